"""Process 3: one for each rank."""

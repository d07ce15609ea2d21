"""Process 2: one for each job."""

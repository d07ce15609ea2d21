"""Process 4: runs the function."""

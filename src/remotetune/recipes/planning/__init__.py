"""What a run will do and whether it fits, worked out before any weights load."""

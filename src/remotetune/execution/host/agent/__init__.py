"""Process 1: answers the caller."""

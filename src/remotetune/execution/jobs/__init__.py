"""A job's stored files and messages."""

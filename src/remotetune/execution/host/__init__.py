"""What runs on a host, in a folder for each process."""

"""What a job's four processes ask of the machine."""

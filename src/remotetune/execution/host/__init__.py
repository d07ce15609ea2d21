"""What runs on the host: a supervisor for the job, and a worker for each rank."""

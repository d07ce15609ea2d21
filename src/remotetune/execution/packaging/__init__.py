"""What is sent beside the call: the project, requirements and environment variables."""

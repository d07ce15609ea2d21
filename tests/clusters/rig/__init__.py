"""Real SSH, Slurm and Ray clusters on one machine, each host in namespaces of its own."""

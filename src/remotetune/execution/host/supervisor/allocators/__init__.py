"""How a supervisor gets a node on each of its job's hosts."""

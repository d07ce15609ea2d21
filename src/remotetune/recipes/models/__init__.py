"""A model and an adapter, as files and NumPy arrays."""

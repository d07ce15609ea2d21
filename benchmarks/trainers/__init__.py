"""The trainers that training.py compares. Each takes a `Work` and returns a `Measurement`."""

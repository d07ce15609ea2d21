"""Runs any Python function somewhere else. Imports no machine-learning library."""

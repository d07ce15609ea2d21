"""Pickles calls, results and exceptions."""

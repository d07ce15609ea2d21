"""Stored runs for people to read: report.html and comparisons."""

"""Runs and plans for people to read: report.html, comparisons, tables for terminals and cells."""

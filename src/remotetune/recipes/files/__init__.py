"""Directories, archives and Hub repositories."""

"""Finds what a chat template can render, and renders rows with it."""

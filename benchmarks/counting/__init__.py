"""Counts what full-size runs would do, with no weights and no accelerator."""

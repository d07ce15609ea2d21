"""Turns records in other trainers' schemas into rows of one form."""

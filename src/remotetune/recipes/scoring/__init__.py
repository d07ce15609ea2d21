"""The user's functions and the built-in metrics, and how answers are scored with them."""

"""One module for each URL scheme. Its `make` takes the URL, and returns the target."""

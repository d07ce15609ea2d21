"""From a file to batches: read, normalise, tokenize, pack. No framework is used here."""

"""From a file to batches: read, normalize, tokenize, pack. No framework is used here."""

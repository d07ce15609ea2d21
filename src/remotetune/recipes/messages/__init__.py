"""What a recipe prints."""

"""The one training loop, and the output folder that it fills."""

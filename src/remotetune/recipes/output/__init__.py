"""The output directory and its checkpoints, here and in a bucket."""

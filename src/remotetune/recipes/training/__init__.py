"""One run: its set-up, the training loop, checkpointing and what it leaves."""

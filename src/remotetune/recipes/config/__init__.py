"""`TuningConfig`, and where its values come from."""

"""The parts of the `gke://` target."""

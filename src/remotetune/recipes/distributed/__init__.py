"""Ranks, meshes and preemption, with no framework."""

"""Sparse attention on each device. `steps` is its door."""

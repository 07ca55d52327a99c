"""Saving, loading and moving weights, by name."""

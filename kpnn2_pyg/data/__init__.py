"""Data, matched to a prior by name."""

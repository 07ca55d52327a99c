"""Scores by name."""

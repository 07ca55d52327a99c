"""Readers of a value per name: classes, outcomes, groups and other IDs."""

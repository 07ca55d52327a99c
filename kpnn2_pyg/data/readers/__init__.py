"""Readers for tables of measurements and of labels."""

"""Readers of measurements. Each gives samples x features."""

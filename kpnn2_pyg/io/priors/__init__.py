"""Readers of priors. Each gives an edge table."""

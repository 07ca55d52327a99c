"""Checking a prior, and making another from it: edges in, edges out."""

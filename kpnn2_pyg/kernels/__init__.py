"""Arithmetic on indices and tensors. Nothing here knows a name."""

"""`PackedMultiheadAttention`."""

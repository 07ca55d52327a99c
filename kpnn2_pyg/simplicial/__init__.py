"""Named simplicial complexes and Simplicial Attention Networks."""

"""From an edge table to a validated, immutable spec."""

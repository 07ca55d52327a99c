"""`HopStack`, and the choice among its three paths."""

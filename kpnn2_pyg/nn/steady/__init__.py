"""`SteadyState`, and the derivatives of its fixed point."""

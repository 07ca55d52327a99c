"""A network on the prior that learns which nodes matter."""

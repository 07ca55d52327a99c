"""From a table to each node's score, tests and theme. No network is trained here."""

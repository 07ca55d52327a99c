"""Files as bytes, lines and cells. Nothing here knows about priors."""

"""Which nodes carry the signal: statistics, themes, and what a network finds when held out."""

"""From measurements as they come to the values and names that a model reads."""

"""From a file to its cells, and from cells to numbers."""

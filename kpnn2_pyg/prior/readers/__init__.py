"""One reader per format of prior. Each gives an edge table with one row per edge."""

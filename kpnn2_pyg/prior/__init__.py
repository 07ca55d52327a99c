"""Edges in, an immutable spec out.

The specs are at this level, since stored pickles name `layered`, `adjacency`, `slots` and
`pickling`. They build on `edgelist`, and `edit` builds on both.
"""

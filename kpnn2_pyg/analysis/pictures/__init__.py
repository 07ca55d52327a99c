"""Pictures of a ranking, and export for Cytoscape. matplotlib is imported on use."""

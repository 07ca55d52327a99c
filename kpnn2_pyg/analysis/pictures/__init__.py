"""Pictures of a ranking, and export for Cytoscape. matplotlib is imported on use."""

from kpnn2_pyg.analysis.pictures.graphml import write_graphml
from kpnn2_pyg.analysis.pictures.network import plot_subnetwork
from kpnn2_pyg.analysis.pictures.scores import plot_heatmap, plot_ranking, plot_size

__all__ = ["plot_heatmap", "plot_ranking", "plot_size", "plot_subnetwork", "write_graphml"]

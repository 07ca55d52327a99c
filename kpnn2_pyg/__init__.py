"""Knowledge-primed neural networks on PyTorch Geometric."""

from kpnn2_pyg import datasets
from kpnn2_pyg.analysis.pictures.graphml import write_graphml
from kpnn2_pyg.analysis.pictures.network import plot_subnetwork
from kpnn2_pyg.analysis.pictures.scores import plot_heatmap, plot_ranking, plot_size
from kpnn2_pyg.analysis.predictor import Predictor
from kpnn2_pyg.analysis.ranking import rank_nodes
from kpnn2_pyg.analysis.simulation import simulate
from kpnn2_pyg.analysis.training import fit_predictor
from kpnn2_pyg.checkpoint.store import load_checkpoint, load_spec, save_checkpoint
from kpnn2_pyg.checkpoint.transfer import TransferReport, transfer_weights
from kpnn2_pyg.data.align import align_inputs
from kpnn2_pyg.data.dataset import PriorDataset
from kpnn2_pyg.data.edges import align_edges
from kpnn2_pyg.data.loader import DataLoader
from kpnn2_pyg.data.readers.labels import read_labels
from kpnn2_pyg.data.readers.matrix import read_table
from kpnn2_pyg.data.restoring import restore_names
from kpnn2_pyg.errors import (
    AlignmentError,
    CheckpointError,
    ConvergenceError,
    Kpnn2Error,
    PriorError,
    ReadError,
)
from kpnn2_pyg.explain.aggregation import aggregate_node_attributions, list_aggregation_methods
from kpnn2_pyg.explain.attribution import node_attributions
from kpnn2_pyg.explain.explainer import Explainer
from kpnn2_pyg.explain.explanation import NamedExplanation
from kpnn2_pyg.explain.naming import map_node_attributions
from kpnn2_pyg.nn.attention import PackedMultiheadAttention
from kpnn2_pyg.nn.conv import HopConv
from kpnn2_pyg.nn.masked import MaskedLinear
from kpnn2_pyg.nn.packed import PackedLinear
from kpnn2_pyg.nn.routing import gather_hop_inputs, gather_outputs, scatter_hop_outputs
from kpnn2_pyg.nn.stack import HopStack
from kpnn2_pyg.nn.steady import SteadyState
from kpnn2_pyg.nn.weights import weight_table
from kpnn2_pyg.prior.adjacency import AdjacencySpec, parse_adjacency
from kpnn2_pyg.prior.hop import Hop, Skip
from kpnn2_pyg.prior.inspection import PriorCheck, check_prior
from kpnn2_pyg.prior.layered import LayeredSpec, parse_layered
from kpnn2_pyg.prior.pruning import PruneReport, prune
from kpnn2_pyg.prior.readers.edgelist import read_edgelist
from kpnn2_pyg.prior.readers.gmt import read_gmt
from kpnn2_pyg.prior.readers.graphml import read_graphml
from kpnn2_pyg.prior.readers.ontology import read_gaf, read_obo
from kpnn2_pyg.prior.readers.reactome import read_reactome
from kpnn2_pyg.prior.readers.sif import read_sif
from kpnn2_pyg.prior.renaming import map_ids, separate_nodes
from kpnn2_pyg.prior.rewiring import rewire
from kpnn2_pyg.prior.shaping import cut_depth, filter_sets, join_priors
from kpnn2_pyg.registry import NameRegistry
from kpnn2_pyg.simplicial.complex import NamedComplex
from kpnn2_pyg.simplicial.conv import SANConv
from kpnn2_pyg.simplicial.lifting import lift
from kpnn2_pyg.simplicial.models import SAN, SimplexReadout
from kpnn2_pyg.simplicial.naming import label_pairs, label_simplices
from kpnn2_pyg.simplicial.walks import two_hole_walks
from kpnn2_pyg.version import __version__

__all__ = [
    "SAN",
    "AdjacencySpec",
    "AlignmentError",
    "CheckpointError",
    "ConvergenceError",
    "DataLoader",
    "Explainer",
    "Hop",
    "HopConv",
    "HopStack",
    "Kpnn2Error",
    "LayeredSpec",
    "MaskedLinear",
    "NameRegistry",
    "NamedComplex",
    "NamedExplanation",
    "PackedLinear",
    "PackedMultiheadAttention",
    "Predictor",
    "PriorCheck",
    "PriorDataset",
    "PriorError",
    "PruneReport",
    "ReadError",
    "SANConv",
    "SimplexReadout",
    "Skip",
    "SteadyState",
    "TransferReport",
    "__version__",
    "aggregate_node_attributions",
    "align_edges",
    "align_inputs",
    "check_prior",
    "cut_depth",
    "datasets",
    "filter_sets",
    "fit_predictor",
    "gather_hop_inputs",
    "gather_outputs",
    "join_priors",
    "label_pairs",
    "label_simplices",
    "lift",
    "list_aggregation_methods",
    "load_checkpoint",
    "load_spec",
    "map_ids",
    "map_node_attributions",
    "node_attributions",
    "parse_adjacency",
    "parse_layered",
    "plot_heatmap",
    "plot_ranking",
    "plot_size",
    "plot_subnetwork",
    "prune",
    "rank_nodes",
    "read_edgelist",
    "read_gaf",
    "read_gmt",
    "read_graphml",
    "read_labels",
    "read_obo",
    "read_reactome",
    "read_sif",
    "read_table",
    "restore_names",
    "rewire",
    "save_checkpoint",
    "scatter_hop_outputs",
    "separate_nodes",
    "simulate",
    "transfer_weights",
    "two_hole_walks",
    "weight_table",
    "write_graphml",
]

"""Named simplicial complexes and Simplicial Attention Networks."""

from kpnn2_pyg.simplicial.complex import NamedComplex
from kpnn2_pyg.simplicial.conv import SANConv
from kpnn2_pyg.simplicial.labels import label_pairs, label_simplices
from kpnn2_pyg.simplicial.lifting import lift
from kpnn2_pyg.simplicial.models import SAN, SimplexReadout
from kpnn2_pyg.simplicial.walks import two_hole_walks

__all__ = [
    "SAN",
    "NamedComplex",
    "SANConv",
    "SimplexReadout",
    "label_pairs",
    "label_simplices",
    "lift",
    "two_hole_walks",
]

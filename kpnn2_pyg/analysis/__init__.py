"""Whole analyses, written with public names only. Only this part trains anything."""

from kpnn2_pyg.analysis.predictor import Predictor
from kpnn2_pyg.analysis.ranking import rank_nodes
from kpnn2_pyg.analysis.simulation import simulate
from kpnn2_pyg.analysis.training import fit_predictor

__all__ = ["Predictor", "fit_predictor", "rank_nodes", "simulate"]

"""One weight per edge, with signs that can be read."""

from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import nn

from kpnn2_pyg.analysis.prediction.predictor import Predictor
from kpnn2_pyg.analysis.samples import as_inputs
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error
from kpnn2_pyg.nn.linear.weights import named_layers, weight_table
from kpnn2_pyg.prior.spec import Spec

PROBES = 2048


def spec_of(model: Any, ranking: xr.Dataset | None) -> Spec:
    """The prior of a model, or the spec itself. ``ranking`` must be of the same prior."""
    specs = {model} if isinstance(model, Spec) else {s.spec for *_, s in named_layers(model)}
    if len(specs) > 1:
        raise Kpnn2Error("The model has layers of several priors. Pass the module that holds one.")
    spec = specs.pop()
    if ranking is not None and ranking.attrs.get("fingerprint") != spec.fingerprint:
        raise AlignmentError(
            "The ranking does not carry the fingerprint of this model's prior. Make both from one "
            "spec, and keep the ranking's attrs."
        )
    return spec


def edge_weights(model: nn.Module, target: str | None = None, data: Any = None) -> pd.Series:
    """By source and target; of an edge's several weights, the one of largest magnitude.

    With a ``target``, nodes are turned so that they rise with it, if `can_turn`.
    """
    table = weight_table(model).sort_values("weight", key=abs, ascending=False, kind="stable")
    table = table.drop_duplicates(["source", "target"])
    if target is not None and can_turn(model, target):
        turns = _turns(model, target, data)
        for end in ("source", "target"):
            table["weight"] *= table[end].map(turns).fillna(1)
    return table.set_index(["source", "target"])["weight"].astype(float)


def can_turn(model: Any, target: str) -> bool:
    """Under tanh, negating all weights into and out of a free node changes no prediction."""
    if not isinstance(model, Predictor) or model.custom or target not in model.targets:
        return False
    registry = model.spec.registry
    return not registry.signs.any() and registry.num_units == registry.num_nodes


@torch.no_grad()
def _turns(model: Any, target: str, data: Any) -> pd.Series:
    """-1 for each node that falls as the model's output rises: in ``data``, or else in noise."""
    random = np.random.default_rng(0)
    if data is None:
        noise = torch.from_numpy(random.standard_normal((PROBES, len(model.mean)), np.float32))
        x = model.mean + noise.to(model.mean) / model.gain.masked_fill(model.gain == 0, torch.inf)
    else:
        inputs = as_inputs(model.spec, data, {})
        x = inputs[random.permutation(len(inputs))[:PROBES]]
    training = model.training
    try:
        output = model.eval()(x)[:, model.targets.index(target)]
        covariance = (output - output.mean()) @ model.activities(model.scaled(x))
    finally:
        model.train(training)
    return pd.Series(np.where(covariance.cpu().numpy() < 0, -1.0, 1.0), list(model.nodes))

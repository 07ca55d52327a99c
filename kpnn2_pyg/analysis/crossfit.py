"""Folds, and one model's pass through them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kpnn2_pyg.analysis.evidence import Evidence, Floats, fold_evidence
from kpnn2_pyg.analysis.predictor import Predictor
from kpnn2_pyg.analysis.samples import Inputs, Outcome, Samples
from kpnn2_pyg.analysis.training import Recipe, Trainer, repeatable
from kpnn2_pyg.explain.attribution import node_attributions
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices

_STRATA = 10
_RELIANCE_SAMPLES = 200
_VALUES_AT_ONCE = 2**17


class Fit(NamedTuple):
    """``estimates`` for the last fold; the rest is ``[targets, nodes]``, where it was asked for."""

    estimates: Floats
    correlation: Floats | None = None
    z: Floats | None = None
    reliance: Floats | None = None


def draw_folds(samples: Samples, folds: int, seed: np.random.SeedSequence) -> list[Indices]:
    """The rows of each fold, sorted by group. Groups are dealt out by class or by quantile."""
    groups, outcome = samples.groups, samples.outcome
    count = groups.max() + 1
    if outcome.classes is None:
        means = np.bincount(groups, outcome.values) / np.bincount(groups)
        strata = (
            np.searchsorted(np.sort(means), means) * min(_STRATA, count // (2 * folds)) // count
        )
    else:
        # A group of several classes goes with its rarest.
        rarity = np.bincount(outcome.values).argsort(kind="stable").argsort()
        strata = np.full(count, len(rarity))
        np.minimum.at(strata, groups, rarity[outcome.values])
    dealt = np.lexsort([np.random.default_rng(seed).permutation(count), strata])
    rows = samples.order[np.argsort(groups[samples.order], kind="stable")]
    places = (np.argsort(dealt) % folds)[groups[rows]]
    return [rows[places == fold] for fold in range(folds)]


def fit_network(
    spec: Spec, samples: Samples, folds: list[Indices], recipe: Recipe, seed: int, tested: bool
) -> Fit:
    """Add one fold at a time to the training set, testing every node on a fold before it joins.

    A fold's test depends on earlier folds through the model alone, so under the null the tests
    add up as independent ones do. The last fold never joins.
    """
    with repeatable(seed, recipe.device):
        trainer = Trainer(spec, samples, recipe)
        predictor, found = trainer.predictor, []
        y = _test_columns(samples.outcome)
        for stage in range(1, len(folds)):
            seen = np.concatenate(folds[:stage])
            trainer.teach_nodes(seen, -(-recipe.steps // (len(folds) - 1)))
            if tested:
                found.append(_test(predictor, samples, y, seen, folds[stage]))
        trainer.teach_output(seen, recipe.steps)
        estimates = predictor.estimates(samples.inputs, folds[-1])
        if not tested:
            return Fit(estimates)
        total = Evidence(*np.sum(found, axis=0))
        some = np.sort(trainer.random.permutation(len(folds[-1]))[:_RELIANCE_SAMPLES])
        reliance = _reliance(predictor, samples.inputs[folds[-1][some]])
    return Fit(estimates, total.correlation(), total.z(), reliance)


def perfect_z(samples: Samples, folds: list[Indices]) -> Floats:
    """Per target, the z that `fit_network` would give a node that equals the outcome."""
    found = [
        [fold_evidence(y[rows, None], y[rows], samples.groups[rows]) for rows in folds[1:]]
        for y in _test_columns(samples.outcome).T
    ]
    return np.concatenate([Evidence(*np.sum(target, axis=0)).z() for target in found])


def _test_columns(outcome: Outcome) -> Floats:
    """Numbers are tested by their normal scores, so that no outlier decides."""
    from scipy.special import ndtri

    if outcome.classes is not None:
        return outcome.columns()
    _, levels, counts = np.unique(outcome.values, return_inverse=True, return_counts=True)
    return ndtri((counts.cumsum() - counts / 2) / len(levels))[levels, None]


@torch.no_grad()
def _activities(predictor: Predictor, x: Tensor) -> Tensor:
    return predictor.activities(predictor.scaled(x)).cpu()


def _slopes(predictor: Predictor, inputs: Inputs, y: Floats, rows: Indices) -> Floats:
    """``[targets, units]``: least squares of ``y`` on each unit alone."""
    centre = y[rows].mean(axis=0)
    total, squares = torch.from_numpy(np.zeros((2, predictor.units)))
    products = total.new_zeros(y.shape[1], predictor.units)
    for part in inputs.parts(rows):
        activities = _activities(predictor, inputs[part]).double()
        products += torch.from_numpy(y[part] - centre).T @ activities
        total += activities.sum(dim=0)
        squares += activities.square_().sum(dim=0)
    return (products / (squares - total**2 / len(rows)).clamp(min=1e-9)).numpy()


def _unit_starts(predictor: Predictor) -> Indices:
    """Each node's first column among the activities, and then their number."""
    registry = predictor.spec.registry
    return np.append(0, registry.widths[registry.positions(predictor.nodes)].cumsum())


def _test(predictor: Predictor, samples: Samples, y: Floats, seen: Indices, new: Indices) -> Floats:
    """`Evidence` as ``[field, target, node]``. The seen rows say how to read a node's units."""
    inputs, starts = samples.inputs, _unit_starts(predictor)
    weights = _slopes(predictor, inputs, y, seen)
    activities = np.concatenate(
        [_activities(predictor, inputs[part]) for part in inputs.parts(new)]
    )
    result = np.empty((len(Evidence._fields), len(weights), len(predictor.nodes)))
    step = max(1, _VALUES_AT_ONCE // len(new))
    for first in range(0, len(predictor.nodes), step):
        bounds = starts[first : first + step + 1]
        units = slice(bounds[0], bounds[-1])
        for target, weight in enumerate(weights):
            readout = activities[:, units] * weight[units]
            if readout.shape[1] >= len(bounds):
                readout = np.add.reduceat(readout, bounds[:-1] - bounds[0], axis=1)
            evidence = fold_evidence(readout, y[new, target], samples.groups[new])
            result[:, target, first : first + step] = evidence
    return result


def _reliance(predictor: Predictor, x: Tensor) -> Floats:
    """How much the change in each output from silencing a node varies between these samples."""
    spec, x = predictor.spec, x.to(predictor.mean.device)
    # What reaches the head directly is all there is for a node that feeds no other.
    weights = predictor.head.weight.numpy(force=True)
    weights = weights if len(weights) == 1 else weights - weights.mean(axis=0)
    activities, starts = _activities(predictor, x).numpy(), _unit_starts(predictor)[:-1]
    result = np.stack([np.add.reduceat(activities * w, starts, 1).std(axis=0) for w in weights])
    place = {name: position for position, name in enumerate(predictor.nodes)}
    for target in range(len(weights) if spec.hidden_nodes else 0):
        found = node_attributions(predictor, x, method="activation_x_gradient", target=target)
        hidden = found.sel(node=list(spec.hidden_nodes)).to_numpy()
        result[target, [place[name] for name in spec.hidden_nodes]] = hidden.std(axis=0)
    # Attributions leave out outputs, so those that feed other nodes are silenced one by one.
    registry = spec.registry
    feeding = np.setdiff1d(np.intersect1d(registry.outputs, registry.sources), registry.inputs)
    with torch.no_grad():
        whole = predictor(x)
        for name in registry.names_at(feeding):
            change = whole - predictor(x, knockout=[name])
            result[:, place[name]] = change.cpu().numpy().std(axis=0)
    return result.astype(np.float64)

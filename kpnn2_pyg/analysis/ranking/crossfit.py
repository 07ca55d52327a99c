"""What the network and its controls find in a fold that they have not seen."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.analysis.prediction.lesson import Lesson
from kpnn2_pyg.analysis.prediction.predictor import Predictor, as_estimates
from kpnn2_pyg.analysis.prediction.training import Recipe, repeatable, train_linear, train_network
from kpnn2_pyg.analysis.samples import Samples
from kpnn2_pyg.explain.attribution import node_attributions
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices

_RELIANCE_SAMPLES = 200
# Activities are float32, so a smaller share of their square is rounding.
_FLAT = 1e-12


class Wiring(NamedTuple):
    """A prior, with its `node_members`."""

    spec: Spec
    members: csr_array


class Fit(NamedTuple):
    """Each model's ``estimates`` for the fold. The rest is the prior's, as ``[targets, nodes]``.

    ``weight`` says for how much the fold's ``correlation`` counts.
    """

    estimates: dict[str, Floats]
    correlation: Floats
    weight: Floats
    reliance: Floats


def fit_fold(
    models: dict[str, Wiring | None], samples: Samples, fold: Indices, recipe: Recipe, seed: int
) -> Fit:
    """Train each model, a linear one for None, on all samples but those of ``fold``."""
    inputs, estimates = samples.inputs, {}
    lesson = Lesson(samples, samples.order[~np.isin(samples.order, fold)])
    for name, wiring in models.items():
        with repeatable(seed, recipe.device):
            if wiring is None:
                linear = train_linear(lesson, recipe).requires_grad_(False)
                out = torch.cat([linear(lesson.scaled(part)) for part in inputs.parts(fold)])
                estimates[name] = as_estimates(out, lesson)
                continue
            predictor = train_network(*wiring, lesson, recipe)
            estimates[name] = predictor.estimates(inputs, fold)
            if name == "prior":
                correlation, weight = _held_out_correlation(predictor, samples, lesson.first, fold)
                some = np.sort(np.random.default_rng(seed).permutation(fold)[:_RELIANCE_SAMPLES])
                reliance = _reliance(predictor, inputs[fold[np.isin(fold, some)]])
    columns = [contrast.column for contrast in samples.outcome.contrasts()]
    return Fit(estimates, correlation, weight, reliance[columns])


@torch.no_grad()
def _activities(predictor: Predictor, x: Tensor) -> Tensor:
    return predictor.activities(predictor.scaled(x)).cpu()


def _unit_starts(predictor: Predictor) -> Indices:
    """Each node's first column among the activities, and then their number."""
    registry = predictor.spec.registry
    return np.append(0, registry.widths[registry.positions(predictor.nodes)].cumsum())


def _held_out_correlation(
    predictor: Predictor, samples: Samples, seen: Indices, new: Indices
) -> tuple[Floats, Floats]:
    """The ``seen`` rows say which unit of a node to read, and with which sign."""
    learned = _correlations(predictor, samples, seen)[0]
    found, weight = _correlations(predictor, samples, new)
    starts = _unit_starts(predictor)
    owners = np.arange(len(starts) - 1).repeat(np.diff(starts))
    best = np.stack([np.lexsort([-np.abs(row), owners])[starts[:-1]] for row in learned])
    return np.take_along_axis(found * np.sign(learned), best, axis=1), weight


def _correlations(predictor: Predictor, samples: Samples, rows: Indices) -> tuple[Floats, Floats]:
    """``[targets, units]``, where each group counts once; and each target's sum of deviations."""
    contrasts, groups = samples.outcome.contrasts(), samples.groups[rows]
    weights = np.stack([c.used[rows] for c in contrasts]) / np.bincount(groups)[groups]
    total = weights.sum(axis=1, keepdims=True)
    weights /= total.clip(min=1e-12)
    y = np.stack([c.y[rows] for c in contrasts])
    y -= (weights * y).sum(axis=1, keepdims=True)
    mean, square, product = np.zeros((3, len(y), predictor.units))
    for part in samples.inputs.parts(np.arange(len(rows))):
        activities = _activities(predictor, samples.inputs[rows[part]]).double().numpy()
        mean += weights[:, part] @ activities
        square += weights[:, part] @ activities**2
        product += (weights * y)[:, part] @ activities
    variance, spread = square - mean**2, np.sqrt((weights * y**2).sum(axis=1, keepdims=True))
    scale = np.sqrt(np.where(variance > _FLAT * square, variance, np.inf))
    return product / scale / spread.clip(min=1e-300), total * spread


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

"""What the network and its controls find in a fold that they have not seen."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.analysis.outcome import Contrast
from kpnn2_pyg.analysis.prediction.lesson import Lesson
from kpnn2_pyg.analysis.prediction.predictor import Predictor, as_estimates
from kpnn2_pyg.analysis.prediction.training import Recipe, repeatable, train_linear, train_network
from kpnn2_pyg.analysis.samples import Samples
from kpnn2_pyg.explain.attribution import node_attributions
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices

_RELIANCE_SAMPLES, _CORRELATION_SAMPLES = 200, 2000
# Inputs are float32, so a smaller share of their square is rounding.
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
    models: dict[str, Wiring | None],
    samples: Samples,
    contrasts: list[Contrast],
    fold: Indices,
    recipe: Recipe,
    seed: int,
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
                slopes = predictor.slopes()
                if samples.outcome.has_reference and len(slopes) > 1:
                    slopes = slopes - slopes[0]
                found = [
                    _correlations(predictor, wiring.members, samples, c, slopes[c.column], fold)
                    for c in contrasts
                ]
                some = np.sort(np.random.default_rng(seed).permutation(fold)[:_RELIANCE_SAMPLES])
                reliance = _reliance(predictor, inputs[fold[np.isin(fold, some)]])
    columns = [contrast.column for contrast in contrasts]
    correlation, weight = map(np.array, zip(*found, strict=True))
    return Fit(estimates, correlation, weight[:, None], reliance[columns])


@torch.no_grad()
def _activities(predictor: Predictor, x: Tensor) -> Tensor:
    return predictor.activities(predictor.scaled(x)).cpu()


def _unit_starts(predictor: Predictor) -> Indices:
    """Each node's first column among the activities, and then their number."""
    registry = predictor.spec.registry
    return np.append(0, registry.widths[registry.positions(predictor.nodes)].cumsum())


def _correlations(
    predictor: Predictor,
    members: csr_array,
    samples: Samples,
    contrast: Contrast,
    slopes: Floats,
    rows: Indices,
) -> tuple[Floats, float]:
    """Of each node's part of the output with the target, and for how much that counts.

    Each group counts once.
    """
    rows = rows[contrast.used[rows]]
    rows = rows[:: -(-len(rows) // _CORRELATION_SAMPLES) or 1]
    if len(np.unique(y := contrast.y[rows])) < 2:
        return np.zeros(members.shape[0]), 0.0
    groups = samples.groups[rows]
    weights = 1 / np.bincount(groups)[groups]
    total = weights.sum()
    weights /= total
    y = y - weights @ y
    wiring, (mean, square, product) = csr_array(members * slopes), np.zeros((3, members.shape[0]))
    for part in samples.inputs.parts(np.arange(len(rows))):
        sums = wiring @ predictor.scaled(samples.inputs[rows[part]]).numpy(force=True).T
        mean += sums @ weights[part]
        square += sums**2 @ weights[part]
        product += sums @ (weights * y)[part]
    variance, spread = square - mean**2, np.sqrt(weights @ y**2)
    scale = np.sqrt(np.where(variance > _FLAT * square, variance, np.inf))
    return product / scale / spread, total * spread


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

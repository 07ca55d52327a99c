"""Which nodes and single inputs deserve larger weights, by the marginal likelihood."""

import heapq
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.analysis.prediction.regression import Posterior, Spectrum
from kpnn2_pyg.registry import Indices

_ROUNDS, _REFITS = 8, 5
_NODES_PER_ROUND, _INPUTS_PER_ROUND = 12, 40
_LARGEST_NODE, _MOST_INPUTS = 200, 400
# Shares of the outcome's variance.
_LEAST_NOISE, _LEAST_BASE = 1e-3, 1e-4
_SINGLE = -1
# Nodes overlap, so there are fewer to search among than their number says.
_NODE_DISCOUNT = 2
# At a lower price, chance nodes soak up the noise, which lets still more of them in.
_LEAST_NODE_PRICE = 4


class Component(NamedTuple):
    """Variance that a ``node``, by its position, adds to each of its ``inputs``."""

    node: int
    inputs: Indices
    variance: float


def learn_relevance(spectrum: Spectrum, members: csr_array) -> tuple[Posterior, dict[int, float]]:
    """The fit, and the variance of each chosen row of ``members`` ``[nodes, inputs]``.

    Candidates join one by one, while the gain in log likelihood exceeds the price of having
    searched among so many. With none, this is ridge regression.
    """
    sizes = np.diff(members.indptr)
    nodes = np.flatnonzero((sizes > 1) & (sizes <= _LARGEST_NODE))
    members = members[nodes].astype(float)
    components: list[Component] = []
    fit = ridge(spectrum)
    untried = np.ones(len(nodes), dtype=bool)
    for _ in range(_ROUNDS):
        added = _additions(fit, components, members, untried)
        if not added:
            break
        fit, components = _refitted(fit, components + added)
        if len(fit.chosen) > _MOST_INPUTS:
            break
    chosen = {int(nodes[c.node]): c.variance for c in components if c.node != _SINGLE}
    return _posterior(
        spectrum, fit.noise, fit.base, components + _doubtful(fit, components)
    ), chosen


def ridge(spectrum: Spectrum) -> Posterior:
    """One variance for all inputs: the mean over the shares of y that they may explain."""
    samples, targets = spectrum.y.shape
    scale = (samples - 1) / max(spectrum.values.sum(), 1e-9)
    shares = expit(np.linspace(-7, 7, 57))
    spread = 1 - shares[:, None] + shares[:, None] * scale * spectrum.values
    squares = (np.square(spectrum.targets).sum(axis=1) / spread).sum(axis=1)
    squares += np.square(spectrum.rest).sum() / (1 - shares) + 1e-12
    volume = np.log(spread).sum(axis=1) + spectrum.spare * np.log(1 - shares)
    evidence = -targets / 2 * (volume + (samples - 1) * np.log(squares))
    odds = np.exp(evidence - evidence.max()) * shares * (1 - shares)
    share, total = odds @ np.stack([shares, squares / (targets * (samples - 1))], 1) / odds.sum()
    return _posterior(spectrum, max((1 - share) * total, _LEAST_NOISE), share * scale * total, [])


def _posterior(
    spectrum: Spectrum, noise: float, base: float, components: list[Component]
) -> Posterior:
    extra = np.zeros(len(spectrum.inputs))
    for component in components:
        extra[component.inputs] += component.variance
    chosen = np.flatnonzero(extra)
    return Posterior(spectrum, noise, base, chosen, extra[chosen])


def _refitted(fit: Posterior, components: list[Component]) -> tuple[Posterior, list[Component]]:
    """MacKay's fixed point: each variance times what the data show over what it leads to expect."""
    spectrum, noise, base = fit.spectrum, fit.noise, fit.base
    targets, values = spectrum.y.shape[1], spectrum.values
    least_base = _LEAST_BASE * len(spectrum.y) / values.sum()
    for _ in range(_REFITS):
        fit = _posterior(spectrum, noise, base, components)
        shown, expected = np.square(fit.dual).mean(axis=1), fit.inverse_diagonal()
        unexplained = shown.sum() + np.square(spectrum.rest / noise).sum() / targets
        noise = max(noise * unexplained / (expected.sum() + spectrum.spare / noise), _LEAST_NOISE)
        base = max(base * (shown @ values) / (expected @ values), least_base)
        rotated = spectrum.inputs[fit.chosen].T.astype(float)
        quality, sparsity = np.zeros((2, len(spectrum.inputs)))
        quality[fit.chosen] = np.square(rotated.T @ fit.dual).mean(axis=1)
        sparsity[fit.chosen] = (rotated * fit.solve(rotated)).sum(axis=0)
        components = [
            c._replace(variance=c.variance * quality[c.inputs].sum() / sparsity[c.inputs].sum())
            for c in components
        ]
    return _posterior(spectrum, noise, base, components), components


def _gain(ratio: Floats, dimensions: Any) -> Floats:
    """In log likelihood, where the data show ``ratio`` times the variance that was expected."""
    ratio = np.maximum(ratio, 1)
    return dimensions / 2 * (ratio - 1 - np.log(ratio))


def _per_contrast(gain: Any, targets: int) -> Any:
    """The columns of several classes are no independent evidence."""
    return gain / max(targets - 1, 1)


def _price(candidates: int, taken: int) -> float:
    """The log odds against one more, which fall as more are found."""
    return max(np.log(candidates / (1 + taken)), 1) if candidates else np.inf


def _additions(
    fit: Posterior, components: list[Component], members: csr_array, untried: np.ndarray
) -> list[Component]:
    """Shortlist candidates as if their inputs were independent, then weigh them exactly."""
    quality, sparsity = fit.quality(), fit.sparsity()
    shown, targets = np.square(quality).mean(axis=1), quality.shape[1]
    expected = members @ sparsity
    dimensions = targets * expected**2 / (members @ sparsity**2)
    rough = _gain(members @ shown / expected, dimensions) * untried
    nodes = np.argsort(-rough, kind="stable")[:_NODES_PER_ROUND]
    inputs = np.argsort(-shown / sparsity, kind="stable")[:_INPUTS_PER_ROUND]
    candidates = [
        Component(node, members.indices[members.indptr[node] : members.indptr[node + 1]], 0)
        for node in nodes[rough[nodes] > 1]
    ]
    candidates += [Component(_SINGLE, inputs[i : i + 1], 0) for i in range(len(inputs))]

    listed = np.unique(np.concatenate([candidate.inputs for candidate in candidates]))
    rotated = fit.spectrum.inputs[listed].T.astype(float)
    quality, overlap = quality[listed], rotated.T @ fit.solve(rotated)
    singles = sum(c.node == _SINGLE for c in components)
    taken = {True: singles, False: len(components) - singles}
    pool = {True: len(shown), False: len(untried)}
    # A gain seldom rises when another candidate joins, so only the best is weighed again.
    queue, added = [(-np.inf, number) for number in range(len(candidates))], []
    while queue:
        number = heapq.heappop(queue)[1]
        candidate = candidates[number]
        own, is_single = np.searchsorted(listed, candidate.inputs), candidate.node == _SINGLE
        block = overlap[np.ix_(own, own)]
        gain, variance = _best_variance(block, quality[own])
        price = _price(pool[is_single], taken[is_single])
        if not is_single:
            price = max(price - _NODE_DISCOUNT, min(_price(len(untried), 0), _LEAST_NODE_PRICE))
        profit = _per_contrast(gain, targets) - price
        if profit <= 0:
            continue
        if queue and -profit > queue[0][0]:
            heapq.heappush(queue, (-profit, number))
            continue
        step = np.linalg.solve(block + np.eye(len(own)) / variance, overlap[own]).T
        quality -= step @ quality[own]
        overlap -= step @ overlap[own]
        added.append(candidate._replace(variance=variance))
        taken[is_single] += 1
        if not is_single:
            untried[candidate.node] = False
    return added


def _best_variance(overlap: Floats, quality: Floats) -> tuple[float, float]:
    """The largest gain from one variance for these inputs, and that variance."""
    values, vectors = np.linalg.eigh(overlap)
    values, shown = values.clip(min=1e-12), np.square(vectors.T @ quality).sum(axis=1)
    trials = np.logspace(-1.5, 4.5, 37) / values.mean()
    growth = 1 + trials[:, None] * values
    gains = (trials[:, None] * shown / growth - quality.shape[1] * np.log(growth)).sum(axis=1) / 2
    return gains.max(), trials[gains.argmax()]


def _doubtful(fit: Posterior, components: list[Component]) -> list[Component]:
    """The best inputs that were not chosen, each with its variance times its probability."""
    quality, sparsity = fit.quality(), fit.sparsity()
    ratio = np.square(quality).mean(axis=1) / sparsity
    price = _price(len(ratio), sum(c.node == _SINGLE for c in components))
    gain = _per_contrast(_gain(ratio, quality.shape[1]), quality.shape[1])
    variances = expit(gain - price) * (ratio - 1).clip(min=0) / sparsity
    best = np.argsort(-ratio, kind="stable")[:_INPUTS_PER_ROUND]
    return [Component(_SINGLE, best[i : i + 1], variances[best[i]]) for i in range(len(best))]

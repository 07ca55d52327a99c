"""Data in which the answer is known."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kpnn2_pyg.analysis.prediction.predictor import standardised
from kpnn2_pyg.analysis.prediction.training import seeds
from kpnn2_pyg.analysis.samples import as_inputs
from kpnn2_pyg.analysis.upstream import upstream_inputs
from kpnn2_pyg.arguments import is_integer, positive_integer, probability, require
from kpnn2_pyg.errors import Kpnn2Error, PriorError, brief
from kpnn2_pyg.prior.spec import Spec

MAX_VALUES = 2**31

_SAMPLES = 1000


class Simulation(NamedTuple):
    """The table, the outcome, and each planted input's weight in the signal."""

    data: Any
    y: pd.Series
    weights: pd.Series


def simulate(
    spec: Spec,
    node: Any,
    *,
    samples: int | None = None,
    data: Any = None,
    noise: float = 0.5,
    prevalence: float | None = None,
    seed: int = 0,
    **table_options: Any,
) -> Simulation:
    """An outcome that depends on the inputs upstream of ``node``, and on no others.

    The signal is the sum of those inputs, standardised, half of them with a minus sign. In a
    signed prior, an input whose paths to ``node`` agree in sign takes that sign.

    Parameters
    ----------
    spec, node
        The prior, and the ID of the node in which to plant the signal.
    samples, data
        The number of samples of independent normal inputs (1,000), or your own table, as
        `rank_nodes` takes it, which keeps its correlations.
    noise
        The standard deviation of the normal noise that is added to the signal; the signal's is 1.
    prevalence
        For a binary outcome: the share of samples, those with the highest values, that are True.
    seed
        Decides the table, the signs and the noise.
    table_options
        How to read ``data``, as for `rank_nodes`.

    Returns
    -------
    The table, the outcome, and each planted input's weight in the signal.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "c"], "target": ["P", "P", "Q"]})
    >>> table, y, weights = kp.simulate(kp.parse_layered(edges), "P", samples=50)
    >>> table.shape, weights.index.tolist()
    ((50, 3), ['a', 'b'])
    """
    position = [require(spec, Spec, "spec").position(node)]
    if not (is_integer(noise) or isinstance(noise, float | np.floating)) or not 0 <= noise < np.inf:
        raise Kpnn2Error(f"`noise` must be a number from 0 up, not {brief(noise)}.")
    random = np.random.default_rng(seeds(seed))
    if data is None:
        data = _normal_table(spec, _SAMPLES if samples is None else samples, random)
    elif samples is not None:
        raise Kpnn2Error("`data` already has its samples. Leave out `samples`.")
    inputs = as_inputs(spec, data, table_options)
    rows = np.arange(len(inputs))
    mean, gain = inputs.scaling(rows)
    planted = np.flatnonzero(upstream_inputs(spec)[position].toarray()[0] & (gain.numpy() > 0))
    if len(planted) == 0:
        raise PriorError(
            f"No input that varies is upstream of {brief(node)}. Choose a node that some input "
            "leads to.",
            [node],
        )
    weights = random.permutation(np.resize([1.0, -1.0], len(planted)))
    forced = _path_signs(spec, int(position[0]))[planted]
    weights = np.where(forced == 0, weights, forced)
    parts = (standardised(inputs[part], mean, gain).numpy() for part in inputs.parts(rows))
    signal = np.concatenate([part[:, planted] @ weights for part in parts])
    values = signal / (signal.std() or 1) + noise * random.standard_normal(len(signal))
    if prevalence is not None:
        values = values > np.quantile(values, 1 - probability(prevalence, "prevalence"))
    names = pd.Index(np.array(spec.input_nodes)[planted], name="input")
    y = pd.Series(values, pd.Index(inputs.samples, name="sample"), name="y")
    return Simulation(data, y, pd.Series(weights, names, name="weight"))


def _normal_table(spec: Spec, samples: Any, random: np.random.Generator) -> pd.DataFrame:
    shape = positive_integer(samples, "samples"), len(spec.input_nodes)
    if shape[0] * shape[1] > MAX_VALUES:
        raise Kpnn2Error(f"A table {shape} is past the limit of {MAX_VALUES:,} values.")
    index = pd.Index([f"sample_{i}" for i in range(samples)], name="sample")
    return pd.DataFrame(random.standard_normal(shape, np.float32), index, list(spec.input_nodes))


def _path_signs(spec: Spec, node: int) -> np.ndarray:
    """Per input, 1 or -1 if all its paths to ``node`` have that sign, else 0."""
    registry = spec.registry
    live = ~np.isin(registry.targets, registry.inputs)
    sources, targets, signs = registry.sources[live], registry.targets[live], registry.signs[live]
    # Whether each node can raise `node`, and whether it can lower it.
    can = np.zeros((2, registry.num_nodes), dtype=bool)
    can[0, node], known = True, 0
    while known < (known := can.sum()):
        passed = (can[:, targets] & (signs >= 0)) | (can[::-1, targets] & (signs <= 0))
        direction, edge = np.nonzero(passed)
        can[direction, sources[edge]] = True
    return can[0, registry.inputs].astype(int) - can[1, registry.inputs]

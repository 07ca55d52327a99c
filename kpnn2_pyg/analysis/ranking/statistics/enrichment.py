"""Whether a node's inputs carry more of the signal than other sets of its size."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.analysis.ranking.statistics.tails import draw_tail

# Up is when the inputs that rise carry twice the signal of those that fall.
_ONE_SIDED = 1 / 3


class Enrichment(NamedTuple):
    """Per node. ``balance`` runs from -1 (all down) to 1 (all up).

    ``parts`` ``[nodes, inputs]`` is what each input adds to the score, or takes from it.
    """

    score: Floats
    p: Floats
    balance: Floats
    parts: csr_array


def enrichment(z: Floats, members: csr_array) -> Enrichment:
    """The signal of an input is z². It is summed over all of a node's inputs, and over each side.

    The score is the mean of the first sum and the stronger side's, each in standard deviations
    of random sets. So inputs that move either way count, and those that move together count more.
    """
    count, sizes = len(z), np.diff(members.indptr)
    signals = np.stack([z**2, z.clip(min=0) ** 2, z.clip(max=0) ** 2])
    standard = signals - signals.mean(axis=1, keepdims=True)
    standard /= signals.std(axis=1, keepdims=True).clip(min=1e-12)
    sums = (members @ signals.T).T
    both, up, down = (members @ standard.T).T
    spread = np.sqrt(sizes * (count - sizes) / max(count - 1, 1))
    # One or two inputs say little about a node, however strong they are.
    trust = np.sqrt((sizes - 0.9).clip(min=0) / (sizes + 1))
    # The larger of two numbers is above 0 by chance alone.
    stronger = np.maximum(up, down) - spread * (standard[1] - standard[2]).std() / np.sqrt(
        2 * np.pi
    )
    score = (both + stronger) / 2 * trust / np.where(spread > 0, spread, np.inf)
    # The test takes |z|, so that no single input makes a discovery of every node that holds it.
    tails = [draw_tail(size, members @ size, sizes) for size in np.sqrt(signals)]

    balance = (sums[1] - sums[2]) / sums[0].clip(min=1e-300)
    parts, side = members.copy(), np.where(up >= down, 1, 2).repeat(sizes)
    parts.data = standard[0, members.indices] + standard[side, members.indices]
    return Enrichment(score, np.minimum(len(tails) * np.min(tails, axis=0), 1), balance, parts)


def directions(balance: Floats) -> np.ndarray:
    names = np.array(["down", "mixed", "up"], dtype=object)
    return names[1 + (balance > _ONE_SIDED).astype(int) - (balance < -_ONE_SIDED)]

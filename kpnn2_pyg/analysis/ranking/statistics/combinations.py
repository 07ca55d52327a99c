"""Nodes whose inputs follow the outcome in pairs, though none does alone."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special
from scipy.sparse import csr_array

from kpnn2_pyg.analysis.inputs import Floats, Inputs
from kpnn2_pyg.analysis.ranking.statistics.effects import Effects
from kpnn2_pyg.analysis.ranking.statistics.tails import gamma_tail
from kpnn2_pyg.analysis.ranking.statistics.units import Units
from kpnn2_pyg.registry import Indices

FEWEST_UNITS, LARGEST_NODE = 100, 100

_MOST_UNITS = 4000
_LARGEST_VALUE = 4
_RANDOM_SETS = 200


class Combinations(NamedTuple):
    """Per node: the two tests and the score. ``shares`` is ``[nodes, inputs]``."""

    score: Floats
    chance_p: Floats
    competitive_p: Floats
    shares: csr_array


def combinations(
    units: Units, inputs: Inputs, effects: Effects, members: csr_array, random: np.random.Generator
) -> Combinations | None:
    """Whether the products that follow the outcome in half of the units do so in the other half.

    None where there are too few units to tell.
    """
    sizes, measured = np.diff(members.indptr), effects.measured
    tested = np.flatnonzero((sizes > 1) & (sizes <= min(LARGEST_NODE, len(measured) // 2)))
    if units.is_paired or units.dimensions < FEWEST_UNITS or len(tested) == 0:
        return None
    halves = _Halves(units, inputs, measured, random)
    strength, z = np.zeros((2, len(sizes)))
    shares = members.copy()
    for node in tested:
        own = slice(*members.indptr[node : node + 2])
        strength[node], z[node], shares.data[own] = halves.agreement(members.indices[own])

    # Where products matter throughout the table, as between cell types, larger sets gain more.
    drawn = np.geomspace(2, sizes[tested].max(), _RANDOM_SETS).round().astype(int)
    sets: list[Any] = [random.choice(len(measured), size, replace=False) for size in drawn]
    found = np.array([halves.agreement(columns)[0] for columns in sets])
    terms = np.column_stack([np.ones(len(drawn)), drawn])
    trend = np.linalg.lstsq(terms, found, rcond=None)[0].clip(min=0)
    spread = np.linalg.lstsq(terms, np.abs(found - terms @ trend), rcond=None)[0].clip(min=0)
    # Pairs are also measured against single inputs, whose z² has the deviation √2 in noise.
    least = max(1, np.square(effects.z).std() / 2**0.5)

    def standardised(values: Floats, sizes: Indices) -> Floats:
        deviation = np.sqrt(np.pi / 2) * (spread[0] + spread[1] * sizes)
        return (values - trend[0] - trend[1] * sizes) / np.maximum(deviation, least)

    score, chance, competitive = np.zeros(len(sizes)), np.ones(len(sizes)), np.ones(len(sizes))
    score[tested] = standardised(strength[tested], sizes[tested])
    chance[tested] = special.ndtr(-z[tested])
    competitive[tested] = gamma_tail(score[tested], standardised(found, drawn))
    return Combinations(score, chance, np.maximum(competitive, special.ndtr(-score)), shares)


class _Halves:
    """The inputs without their own effects, standardised, in two halves of the units."""

    def __init__(
        self, units: Units, inputs: Inputs, measured: Indices, random: np.random.Generator
    ) -> None:
        axis = units.axis
        rows = random.permutation(len(axis))[:_MOST_UNITS]
        # Dealt out by outcome, so that a rare class is in both halves.
        rows = rows[np.argsort(axis[rows], kind="stable")][: len(rows) // 2 * 2].reshape(-1, 2).T
        x = np.empty((inputs.width, *rows.shape), np.float32)
        for columns, _, _, residuals in units.blocks(inputs):
            block = residuals[rows.ravel()]
            block /= block.std(axis=0).clip(min=1e-300)
            x[columns] = block.clip(-_LARGEST_VALUE, _LARGEST_VALUE).T.reshape(-1, *rows.shape)
        y = axis[rows] - axis[rows].mean(axis=1, keepdims=True)
        self.x = x[measured]
        self.y = (y / np.linalg.norm(y, axis=1, keepdims=True).clip(min=1e-300)).astype(np.float32)

    def agreement(self, columns: Indices) -> tuple[float, float, Floats]:
        """Its size, its z given either half, and each input's share of it."""
        x = self.x[columns].swapaxes(0, 1)
        weighted = x * self.y[:, None]
        effects = weighted @ x.swapaxes(1, 2)
        effects *= 1 - np.eye(len(columns), dtype=np.float32)
        shares = (effects[0] * effects[1]).sum(axis=1)
        # What each unit adds when the other half's effects predict its outcome.
        terms = np.einsum("hij,hij->hj", effects[::-1] @ x, weighted)
        noise = np.sqrt(np.square(terms, dtype=float).sum(axis=1).max())
        # Correlated inputs agree more by chance; for independent ones this is their number.
        overlap = np.vdot(*(x @ x.swapaxes(1, 2))) / x.shape[2] ** 2
        total = float(shares.sum())
        return total / max(overlap, 1) / 2**0.5, total / max(noise, 1e-30), shares

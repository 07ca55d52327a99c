"""Joining samples by name."""

from collections.abc import Iterable

import numpy as np

from kpnn2_pyg.arguments import repeated
from kpnn2_pyg.errors import AlignmentError, advice, preview
from kpnn2_pyg.prior.edgelist.mismatch import near_misses
from kpnn2_pyg.registry import Indices


def refuse_repeated_samples(samples: Iterable[str], what: str) -> None:
    if twice := repeated(samples):
        fault = (
            "The data repeat sample {}, so {} cannot be joined by name. Give each sample its own "
            "name; in an AnnData, obs_names_make_unique() does."
        )
        raise AlignmentError(advice(fault, preview(twice), what), twice)


def join_samples(samples: list[str], others: list[str], what: str, fix: str) -> Indices:
    """The position in ``others`` of each sample."""
    refuse_repeated_samples(samples, what)
    positions = {name: position for position, name in enumerate(others)}
    if missing := [name for name in samples if name not in positions]:
        if found := near_misses(missing, set(others).difference(samples)):
            fix = f"{found[0].finding}: spell the samples alike in both."
        raise AlignmentError(
            advice("{:,} of {:,} samples are absent from {}: ", len(missing), len(samples), what)
            + f"{preview(missing)}. Its own names are {preview(others) or 'none'}. "
            + fix,
            missing,
        )
    wanted = set(samples)
    if twice := repeated(name for name in others if name in wanted):
        fault = advice("Sample {} is repeated in {}. Keep one row for each.", preview(twice), what)
        raise AlignmentError(fault, twice)
    return np.array([positions[name] for name in samples], dtype=np.int64)

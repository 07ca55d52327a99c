"""Which row of a file of labels belongs to which sample."""

import re
from itertools import product, takewhile

import numpy as np

from kpnn2_pyg.errors import AlignmentError, advice, brief
from kpnn2_pyg.io.labels.joining import join_samples
from kpnn2_pyg.io.labels.options import LabelOptions
from kpnn2_pyg.io.notes import left_out
from kpnn2_pyg.io.source import Source
from kpnn2_pyg.io.tables.layout import numbered
from kpnn2_pyg.prior.edgelist.mismatch import CASE, near_misses

BY_POSITION = advice("If its rows are in the order of the samples, pass `by_position=True`.")
# Never within a number or a word: S10 is not S1 with a suffix.
_BOUNDARY = re.compile(r"(?<![^\W_])|(?![^\W_])|(?<=[a-z\d])(?=[A-Z])")


def match_samples(
    file: Source, own: list[str], options: LabelOptions
) -> tuple[list[str], np.ndarray, list[str]]:
    """The names that get a value, the row in ``own`` of each, and notes."""
    samples, notes = options.samples, []
    if samples is None:
        return own, np.arange(len(own)), []
    if options.by_position:
        _check_positions(file, own, samples)
        return samples, np.arange(len(own)), []
    is_positional = len(own) == len(samples) and _are_row_numbers(own)
    pairs, finding = _respelled_samples(samples, own)
    if pairs and not is_positional:
        if not options.restore_names:
            raise AlignmentError(
                f"{file.name} names the samples otherwise than the data do. {finding}: "
                + advice("spell them alike, or pass `restore_names=True`."),
                pairs.values(),
            )
        own = [pairs.get(name, name) for name in own]
        notes.append(f"Samples were matched to {file.name} although {finding}.")
    if options.skip_absent and not is_positional:
        shared = set(own).intersection(samples)
        if shared and not near_misses(set(samples) - shared, set(own) - shared):
            samples = [name for name in samples if name in shared]
    fix = BY_POSITION if is_positional else "Add them, or drop them from the data."
    rows = join_samples(samples, own, file.name, fix)
    unused = np.delete(np.array(own, dtype=object), rows).tolist()
    return samples, rows, notes + left_out(unused, f"samples that only {file.name} has")


def _check_positions(file: Source, own: list[str], samples: list[str]) -> None:
    if len(own) != len(samples):
        raise AlignmentError(
            f"{file.name} has {len(own):,} rows for {len(samples):,} samples, so they cannot be "
            "matched by position. Name the samples in it, "
            + advice("or say with `header=` whether its first row is a header.")
        )
    moved = {name for name, sample in zip(own, samples, strict=True) if name != sample}
    if not (moved.isdisjoint(samples) or _are_row_numbers(own)):
        fault = "{} names samples, in another order. Leave out `by_position=True`."
        raise AlignmentError(advice(fault, file.name))


def _are_row_numbers(names: list[str]) -> bool:
    counted = numbered(len(names) + 1)
    return names in (counted[:-1], counted[1:])


def _respelled_samples(samples: list[str], own: list[str]) -> tuple[dict[str, str], str]:
    """The samples' names by the names that stand for them in ``own``, and how the two differ."""
    shared = set(samples).intersection(own)
    if len(shared) == len(samples):
        return {}, ""
    absent, unused = (
        [n for n in dict.fromkeys(names) if n not in shared] for names in (samples, own)
    )
    if found := [f for f in near_misses(absent, unused) if f.respelling is not CASE]:
        return {old: new for f in found for old, new in f.pairs.items()}, found[0].finding
    pairs = {} if shared else _without_affixes(absent, set(unused))
    if not pairs:
        return {}, ""
    short, long = next(iter(pairs.items()))
    return pairs, (
        f"{len(pairs):,} names differ only by a folder, prefix or ending ({brief(long)} for "
        f"{brief(short)})"
    )


def _shared_length(names: list[str]) -> int:
    pairs = zip(min(names), max(names), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _without_affixes(samples: list[str], own: set[str]) -> dict[str, str]:
    """The best match after cutting the same start and end from all, unless another is as good."""
    found: list[dict[str, str]] = []
    for names in (samples, [re.split(r"[/\\]", name)[-1] for name in samples]):
        if len(names) < 2 or len(set(names)) < len(names):
            continue
        front, back = _shared_length(names), _shared_length([name[::-1] for name in names])
        starts = [i for i in range(front + 1) if all(_BOUNDARY.match(n, i) for n in names)]
        ends = [i for i in range(back + 1) if all(_BOUNDARY.match(n, len(n) - i) for n in names)]
        for start, end in product(starts, ends):
            stems = (name[start : len(name) - end] for name in names)
            pairs = {stem: name for stem, name in zip(stems, samples, strict=True) if stem in own}
            if len(pairs) > 1 and pairs not in found:
                found.append(pairs)
    found.sort(key=len, reverse=True)
    return found[0] if found and len(found[0]) > max(map(len, found[1:]), default=0) else {}

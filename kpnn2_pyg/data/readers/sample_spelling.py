"""Samples that the data name otherwise than the labels do: by a file's path, or as R does."""

import re
from itertools import product, takewhile

from kpnn2_pyg.errors import brief
from kpnn2_pyg.prior.edgelist.mismatch import CASE, near_misses

# Never within a number or a word: S10 is not S1 with a suffix.
_BOUNDARY = re.compile(r"(?<![^\W_])|(?![^\W_])|(?<=[a-z\d])(?=[A-Z])")


def respelled_samples(samples: list[str], own: list[str]) -> tuple[dict[str, str], str]:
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

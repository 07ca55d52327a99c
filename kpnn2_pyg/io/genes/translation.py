"""The prior's name for each feature. A feature that could be several genes gets none."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kpnn2_pyg.errors import brief, preview
from kpnn2_pyg.io.genes.catalogue import (
    FORMER,
    KINDS,
    MOUSE_SYMBOL,
    SYMBOL,
    are_symbols,
    genes_of,
    grouped,
    identified,
)

# It keeps such a feature in a sample's total, and away from any gene that is spelled like it.
UNMATCHED = " (unmatched)"

IdTable = Mapping[str, Sequence[str]]


class Translation(NamedTuple):
    """``names`` holds one for each feature, and may repeat."""

    names: list[str]
    notes: list[str]


def translate(features: list[str], inputs: Collection[str], ids: IdTable | None) -> Translation:
    """By the table ``ids`` if it has any feature, and else by the built-in one."""
    inputs = set(inputs)
    if ids and any(name in ids for name in features):
        spelled = _spellings(inputs) if are_symbols(inputs) else {}
        genes = [
            {_as_in_prior(gene, inputs, spelled) for gene in ids.get(name, ())} for name in features
        ]
        return _by_id(features, genes, inputs, inputs, "IDs of the given table")
    if inputs.issuperset(features) or not are_symbols(inputs):
        return Translation(features, [])
    if (kind := identified(features)) in (None, SYMBOL):
        return _by_symbol(features, inputs) if kind else Translation(features, [])
    spelled = _spellings(inputs)
    genes = [{spelled.get(gene, gene) for gene in genes_of(name, kind)} for name in features]
    # A mouse gene may have the symbol of a human one that is not its orthologue.
    kept = {name for name in inputs if kind != MOUSE_SYMBOL or not genes_of(name, SYMBOL)}
    return _by_id(features, genes, inputs, kept, KINDS[kind])


def _spellings(inputs: set[str]) -> dict[str, str]:
    """By approved symbol, the outdated one that the prior has in its place."""
    found = ((genes_of(name, SYMBOL), name) for name in inputs)
    names = grouped((genes[0], name) for genes, name in found if len(genes) == 1)
    return {gene: old[0] for gene, old in names.items() if len(old) == 1 and gene not in inputs}


def _as_in_prior(symbol: str, inputs: set[str], spelled: dict[str, str]) -> str:
    genes = () if symbol in inputs else genes_of(symbol, SYMBOL) or genes_of(symbol.upper(), SYMBOL)
    name = spelled.get(genes[0], genes[0]) if len(genes) == 1 else symbol
    return name if name in inputs else symbol


def _by_symbol(features: list[str], inputs: set[str]) -> Translation:
    spelled, passed_on = _spellings(inputs), _passed_on(features, inputs)
    taken = set(features).difference(passed_on)
    # A table with both the former and the present symbol means two things by them.
    meant = (_as_in_prior(passed_on.get(name, name), inputs, spelled) for name in features)
    names = [old if new in taken else new for old, new in zip(features, meant, strict=True)]
    changed = [(old, new) for old, new in zip(features, names, strict=True) if old != new]
    if not changed:
        return Translation(features, [])
    note = (
        f"{len(changed):,} of the data's symbols were matched to the prior by another "
        f"symbol of the same gene, such as {brief(changed[0][0])} to {brief(changed[0][1])}."
    )
    return Translation(names, [note])


def _passed_on(features: list[str], inputs: set[str]) -> dict[str, str]:
    """What the data mean by a symbol whose present owner they list under its former one."""
    own = set(features)
    owners = (genes_of(name, FORMER) for name in own - inputs if genes_of(name, SYMBOL) != (name,))
    found = {}
    for name in own.intersection(genes[0] for genes in owners if len(genes) == 1):
        if earlier := [gene for gene in genes_of(name, FORMER) if gene not in own]:
            found[name] = earlier[0] if len(earlier) == 1 else name + UNMATCHED
    return found


def _by_id(
    features: list[str], genes: list[set[str]], inputs: set[str], kept: set[str], kind: str
) -> Translation:
    names, matched, doubtful = [], [], []
    for feature, found in zip(features, genes, strict=True):
        if len(found) == 1:
            names.append(min(found))
            matched.append((feature, names[-1]))
        else:
            names.append(feature if feature in kept else feature + UNMATCHED)
            doubtful += [feature] * bool(found)
    if not (used := [pair for pair in matched if pair[1] in inputs]):
        return Translation(features, [])
    what = "human orthologue" if kind.startswith("mouse") else "gene"
    notes = [
        f"The features were read as {kind}: {len(matched):,} of {len(features):,} were matched to "
        f"one {what} each, such as {brief(used[0][0])} to {brief(used[0][1])}. They cover "
        f"{len(inputs.intersection(names)):,} of the prior's {len(inputs):,} inputs."
    ]
    if doubtful:
        notes.append(f"Not used, since each could be several genes: {preview(doubtful)}.")
    return Translation(names, notes)

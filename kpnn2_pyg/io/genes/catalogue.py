"""The built-in table of gene identifiers. Its credits are in ``datasets/example/CREDITS.md``."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from importlib.resources import as_file, files
from typing import TypeAlias

import pandas as pd

Genes: TypeAlias = dict[str, tuple[str, ...]]

SYMBOL, FORMER, MOUSE_SYMBOL = "symbol", "previous_symbol", "mouse_symbol"
KINDS = {
    SYMBOL: "human symbols",
    "ensembl": "human Ensembl IDs",
    "entrez": "human Entrez IDs",
    "uniprot": "human UniProt accessions",
    MOUSE_SYMBOL: "mouse symbols",
    "mouse_ensembl": "mouse Ensembl IDs",
}
_JUDGED = 2000
_MOST = 0.5
# An ID without its version, its isoform, R's X, or the number that a reader gave its copy.
_STEM = re.compile(
    r"(?:(ENS[A-Z]+\d+)\.\d+|X?(\d+)(?:\.0)?|([A-Z]\d\w{4,8})-\d+|(.*?))(?: \(\d+\))?"
)


@cache
def _table() -> pd.DataFrame:
    with as_file(files(__package__) / "gene_ids.csv.gz") as path:
        return pd.read_csv(path, dtype=object, na_filter=False)


@cache
def _genes(kind: str) -> Genes:
    """The approved symbols that each identifier of this kind stands for."""
    table = _table()
    if kind == SYMBOL:
        approved = table["symbol"].unique().tolist()
        # A present symbol overrules another gene's former one. GSEA writes C1ORF43 for C1orf43.
        capitals = {name.upper(): (name,) for name in approved}
        return _genes(FORMER) | capitals | {name: (name,) for name in approved}
    rows = table[table["kind"] == kind]
    found = grouped(zip(rows["id"].tolist(), rows["symbol"].tolist(), strict=True))
    if kind == MOUSE_SYMBOL:
        for name, genes in found.items():
            found[name] = tuple(gene for gene in genes if gene.upper() == name.upper()) or genes
    return found


def grouped(pairs: Iterable[tuple[str, str]]) -> Genes:
    found: Genes = {}
    for name, gene in dict.fromkeys(pairs):
        found[name] = (*found.get(name, ()), gene)
    return found


def genes_of(name: str, kind: str) -> tuple[str, ...]:
    """The human genes that this name may stand for."""
    known = _genes(kind)
    if name in known or kind in (SYMBOL, FORMER):
        return known.get(name, ())
    # MaxQuant joins the proteins of a group with semicolons, and R writes a point for a hyphen.
    stems = map(_stem, name.split(";"))
    return tuple({gene: 0 for stem in stems for gene in known.get(stem.replace(".", "-"), ())})


def _stem(name: str) -> str:
    found = _STEM.fullmatch(name.strip())
    return "".join(found.groups("")) if found else name


def _kind_of(names: Sequence[str]) -> tuple[str, float]:
    """The kind of identifier that explains most of the names, and the share that it explains."""
    names = names[:: len(names) // _JUDGED + 1]
    shares: dict[str, float] = {}
    for kind in KINDS:
        shares[kind] = sum(bool(genes_of(name, kind)) for name in names) / max(len(names), 1)
        if kind == "entrez" and shares[kind] <= _MOST:
            shares[kind] = 0
        if shares[kind] > _MOST:
            break
    best = max(shares, key=shares.__getitem__)
    return best, shares[best]


def identified(names: Sequence[str]) -> str | None:
    """The kind of these names, if any is a gene's. Running numbers are not Entrez IDs."""
    kind, share = _kind_of(names)
    if kind == "entrez":
        numbers = {int(stem) for stem in map(_stem, names) if stem.isdecimal()}
        share *= max(numbers, default=0) - min(numbers, default=0) > 2 * len(numbers)
    return kind if share else None


def are_symbols(names: Collection[str], kinds: Collection[str] = (SYMBOL,)) -> bool:
    """Whether most of the names are gene symbols, by default human ones."""
    kind, share = _kind_of(sorted(names))
    return kind in kinds and share > _MOST

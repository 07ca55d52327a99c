"""Ontologies in OBO, and their annotations in GAF."""

import io
import re
import warnings
from collections.abc import Iterable

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kpnn2_pyg.arguments import check_choice, name_collection
from kpnn2_pyg.errors import Kpnn2Error, advice, preview
from kpnn2_pyg.io.notes import left_out, with_notes
from kpnn2_pyg.io.priors.result import edge_table
from kpnn2_pyg.io.source import FilePath, Source
from kpnn2_pyg.io.text.cells import are_empty, are_in, as_cells, as_mask, matches
from kpnn2_pyg.io.text.ragged import Fields

_RELATIONS = ("is_a", "part_of")
# These are written from the whole to the part.
_DOWNWARD = {"has_part", "has_component"}
# An ID ends, with or without a space, at a comment or at modifiers in braces.
_USED_LINE = re.compile(
    r"^[ \t]*(\[\w+\]|name:.*|(?:id|namespace|default-namespace|alt_id|is_a|relationship|"
    r"is_obsolete|replaced_by):[^!{\n]*)",
    re.MULTILINE,
)
_ASPECTS = {"biological_process": "P", "molecular_function": "F", "cellular_component": "C"}
_ID, _SYMBOL, _QUALIFIER, _TERM, _EVIDENCE, _ASPECT = 1, 2, 3, 4, 6, 8
_GAF_FIELDS = 15
# The Relation Ontology's IDs, which files use without defining them.
_STANDARD = {
    "bfo_0000050": "part_of",
    "bfo_0000051": "has_part",
    "ro_0002180": "has_component",
    "ro_0002211": "regulates",
    "ro_0002212": "negatively_regulates",
    "ro_0002213": "positively_regulates",
    "is_part_of": "part_of",
    "partof": "part_of",
    "haspart": "has_part",
}
_TYPEDEF = re.compile(r"\[Typedef\](.*?)(?=\n[ \t]*\[|\Z)", re.DOTALL)
_TAG = re.compile(r"^[ \t]*(id|name|xref):[ \t]*([^!{\n]*[^!{\s])", re.MULTILINE)


def read_obo(
    path: FilePath, *, relations: Iterable[str] = _RELATIONS, namespace: str | None = None
) -> pd.DataFrame:
    r"""Read an ontology as edges from each term to its parents, with the ``relation``.

    Terms are named by their current ID and labelled by their name. Obsolete terms are left out.

    Parameters
    ----------
    path
        The file, which may be compressed.
    relations
        The relations to follow, by name or ID. ``has_part`` is turned around, to go from the part
        to the whole.
    namespace
        The one branch to keep, such as ``"biological_process"``.

    Returns
    -------
    DataFrame
        ``source`` (the term), ``target`` (its parent) and ``relation``.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("terms.obo").write_text("[Term]\nid: X:2\nis_a: X:1\n")
    >>> kp.read_obo("terms.obo").to_numpy().tolist()
    [['X:2', 'X:1', 'is_a']]
    """
    ontology = _Ontology(path)
    links = ontology.links(relations, namespace)
    sources, targets, kinds = ([link[i] for link in links] for i in range(3))
    edges = edge_table(ontology.file, sources, targets, {"relation": kinds}, ontology.labels)
    return with_notes(edges, ontology.notes)


def read_gaf(
    path: FilePath,
    ontology: FilePath | None = None,
    *,
    genes: str = "symbol",
    exclude_evidence: Iterable[str] = (),
    relations: Iterable[str] = _RELATIONS,
    namespace: str | None = None,
) -> pd.DataFrame:
    r"""Read GO annotations as edges from gene to term, with the ``evidence``. ``NOT`` rows go.

    Parameters
    ----------
    path
        The file, which may be compressed.
    ontology
        An OBO file. Alternative and replaced IDs then become current ones, and the terms above
        the annotated ones are added. A warning counts the terms that are unknown, which stay, and
        those that are obsolete without one replacement, which go.
    genes
        ``"symbol"``, or ``"id"`` for the database's IDs, labelled by symbol.
    exclude_evidence
        Evidence codes to leave out, such as ``["IEA", "ND"]``.
    relations, namespace
        As for `read_obo`.

    Returns
    -------
    DataFrame
        ``source``, ``target`` and ``evidence``; with ``ontology`` also ``relation``.

    Examples
    --------
    >>> from pathlib import Path
    >>> fields = ["UniProtKB", "P04637", "TP53", "", "GO:0006915", "", "IDA", "", "P"]
    >>> _ = Path("human.gaf").write_text("\t".join(fields + ["-"] * 6))
    >>> kp.read_gaf("human.gaf").to_numpy().tolist()
    [['TP53', 'GO:0006915', 'IDA']]
    """
    check_choice(genes, "genes", "symbol", "id")
    file = Source(path)
    rows = _annotations(file, name_collection(exclude_evidence, "exclude_evidence"), namespace)
    sources, labels = rows.column(_SYMBOL if genes == "symbol" else _ID), {}
    if genes == "id":
        labels = dict(zip(sources.to_pylist(), rows.column(_SYMBOL).to_pylist(), strict=True))
    terms, evidence = rows.column(_TERM), rows.column(_EVIDENCE)
    if ontology is None:
        return edge_table(file, sources, terms, {"evidence": evidence.to_pandas()}, labels)

    known = _Ontology(ontology)
    written = terms.unique()
    current = [known.current(term) for term in written.to_pylist()]
    known.warn_of_strays(written.to_pylist(), current)
    terms = pa.array(current, sources.type).take(pc.index_in(terms, written))
    links = known.links(relations, namespace)
    graph = nx.DiGraph(link[:2] for link in links)
    fed = {n for layer in nx.bfs_layers(graph, list(set(current) & set(graph))) for n in layer}
    links = [link for link in links if link[0] in fed]
    children, parents, kinds = (pa.array([link[i] for link in links], terms.type) for i in range(3))

    def stacked(first: pa.Array, second: pa.Array) -> pa.ChunkedArray:
        return pa.chunked_array([first.filter(terms.is_valid()), second])

    attributes = {
        "evidence": stacked(evidence, pa.nulls(len(links), terms.type)).to_pandas(),
        "relation": stacked(pa.nulls(len(terms), terms.type), kinds).to_pandas(),
    }
    ends = stacked(sources, children), stacked(terms, parents)
    return with_notes(edge_table(file, *ends, attributes, {**labels, **known.labels}), known.notes)


def _annotations(file: Source, excluded: list[str], namespace: str | None) -> Fields:
    if namespace is not None and namespace not in _ASPECTS:
        raise Kpnn2Error(advice("`namespace=` must be one of {}.", preview(list(_ASPECTS))))
    rows = Fields.split(file.read_text()).below_title()
    broken = rows.counts < _GAF_FIELDS
    if len(rows) and not broken.any():
        broken = ~matches(rows.column(_TERM), r"^\w+:\S+$")
        broken |= are_empty(rows.column(_ID)) | are_empty(rows.column(_SYMBOL))
    if len(rows) == 0 or broken.any():
        raise file.error(
            f"A GAF line has at least {_GAF_FIELDS} fields, separated by tabs, with an ID and a "
            "symbol in the second and third and a term in the fifth. Correct or delete the line, "
            "or fetch the file again.",
            next(iter(rows.lines[broken]), 1),
        )
    negated = matches(rows.column(_QUALIFIER), r"(?i)(^|\|) *NOT *(\||$)")
    keep = ~(negated | are_in(rows.column(_EVIDENCE), as_cells(list(map(str.upper, excluded)))))
    if namespace is not None:
        keep &= as_mask(pc.equal(rows.column(_ASPECT), _ASPECTS[namespace]))
    return rows[np.flatnonzero(keep)]


class _Ontology:
    """An OBO file, parsed by obonet. It is given only the lines that matter here."""

    def __init__(self, path: FilePath) -> None:
        import obonet

        self.file = Source(path)
        self.notes: list[str] = []
        written = self.file.read_text()
        self._relations = _relation_names(written)
        lines = "\n".join(["ontology: prior", *map(str.rstrip, _USED_LINE.findall(written))])
        text = re.sub("[ \t\N{NO-BREAK SPACE}]+", " ", lines).replace("\n[", "\n\n[")
        if "\n[Term]" not in text:
            raise self.file.error("It has no [Term], so it is not an OBO file. OWL is not read.")
        if nameless := re.search(r"\[Term\](?!(\n.+)*\nid:)", text):
            number = text.count("[Term]", 0, nameless.end())
            raise self.file.error(f"[Term] number {number:,} has no id. Add one, or delete it.")
        try:
            self.graph = obonet.read_obo(io.StringIO(text), ignore_obsolete=False)
        except (ValueError, KeyError) as cause:
            raise self.file.damaged(cause, "OBO") from None
        self.terms = {term: tags for term, tags in self.graph.nodes(data=True) if tags}
        self.labels = {
            term: re.sub(r"\\(.)", r"\1", tags["name"])
            for term, tags in self.terms.items()
            if tags.get("name")
        }
        self._primary = {
            other: term for term, tags in self.terms.items() for other in tags.get("alt_id", ())
        }

    def _name_of(self, relation: str) -> str:
        return self._relations.get(name := _plain(relation), name)

    def _is_obsolete(self, term: str) -> bool:
        return self.terms.get(term, {}).get("is_obsolete") == "true"

    def current(self, term: str) -> str | None:
        """The ID to use for a term; None if it is obsolete without one replacement."""
        seen = set()
        while term not in seen:
            seen.add(term)
            term = self._primary.get(term, term)
            if not self._is_obsolete(term):
                return term
            if len(replacements := self.terms[term].get("replaced_by", ())) != 1:
                break
            term = replacements[0]
        return None

    def links(self, relations: Iterable[str], namespace: str | None) -> list[tuple[str, str, str]]:
        """(child, parent, relation), by current IDs."""
        wanted = set(map(self._name_of, name_collection(relations, "relations")))
        kinds = {kind: self._name_of(kind) for kind in {kind for _, _, kind in self.graph.edges}}
        found = set(kinds.values())
        if unknown := sorted(wanted - found - set(_RELATIONS)):
            fix = advice("Give `relations=` some of {}.", preview(sorted(found)))
            raise self.file.error(f"It has no relation {preview(unknown)}. " + fix)
        self.notes = left_out(sorted(found - wanted), "relations that are not followed")
        default = self.graph.graph.get("default-namespace", [None])[0]
        spaces = {term: tags.get("namespace", default) for term, tags in self.terms.items()}
        if namespace is not None and namespace not in spaces.values():
            own = preview(sorted(filter(None, set(spaces.values()))))
            raise self.file.error(advice("`namespace=` must be one of its own: {}.", own))
        current = {term: self.current(term) for term in self.graph}
        links = []
        for term, other, written in self.graph.edges:
            child, parent, kind = current[term], current[other], kinds[written]
            if kind in wanted and child and parent and child != parent:
                inside = namespace is None or spaces.get(child) == spaces.get(parent) == namespace
                if inside and not self._is_obsolete(term):
                    links.append(
                        (parent, child, kind) if kind in _DOWNWARD else (child, parent, kind)
                    )
        return links

    def warn_of_strays(self, written: list[str], current: list[str | None]) -> None:
        notes = []
        if unknown := [term for term in current if term and term not in self.graph]:
            notes.append(
                f"{len(unknown):,} annotated terms are not in {self.file.name} and stay without "
                f"parents: {preview(unknown)}. Use the full ontology of the same release."
            )
        if gone := [term for term, now in zip(written, current, strict=True) if now is None]:
            notes.append(f"Annotations to the obsolete terms {preview(gone)} are left out.")
        if notes:
            warnings.warn(" ".join(notes), stacklevel=3)


def _plain(relation: str) -> str:
    """Without a web address or the former prefix OBO_REL, and with underscores between words."""
    name = re.sub(r"\W+", "_", re.sub(r".*[/#]|^OBO_REL:", "", relation)).lower()
    return _STANDARD.get(name, name)


def _relation_names(text: str) -> dict[str, str]:
    """One name per relation, by its `_plain` ID, name or cross-reference."""
    names: dict[str, str] = {}
    for stanza in _TYPEDEF.findall(text):
        tags = [(tag, _plain(value)) for tag, value in _TAG.findall(stanza)]
        # A standard name, or else the ID if that is a word, or else the name.
        ranked = [value for _, value in tags if value in _STANDARD.values()]
        ranked += [value for tag, value in tags if tag == "id" and not value[-1].isdigit()]
        ranked += [value for tag, value in tags if tag == "name"]
        names.update({value: ranked[0] for _, value in tags if ranked})
    return names

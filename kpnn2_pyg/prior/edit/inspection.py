"""Everything that is wrong with a prior, at once."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import networkx as nx

from kpnn2_pyg.arguments import name_collection, repeated
from kpnn2_pyg.errors import PriorError, advice, preview
from kpnn2_pyg.prior.edgelist.edges import Edgelist, Edges, as_edges, isolated_nodes
from kpnn2_pyg.prior.edgelist.merging import merge_repeats
from kpnn2_pyg.prior.edgelist.mismatch import alike_names, dates_hint, excel_dates
from kpnn2_pyg.prior.edgelist.signs import SIGN, count_signs, edge_signs
from kpnn2_pyg.prior.edgelist.topology import cycle_groups, interior_graph, longest_path_layers
from kpnn2_pyg.prior.edit.pruning import measure_overlap
from kpnn2_pyg.registry import Indices


@dataclass(repr=False)
class PriorCheck:
    """What `check_prior` found. Printing it gives all of it.

    Attributes
    ----------
    facts : dict
        Counts by name: ``nodes``, ``edges``, ``layers`` and so on.
    problems, notes : list of str
        What would fail or lose data, and what is merely worth a look.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H"], "target": ["H", "H", "Y"]})
    >>> found = kp.check_prior(edges)
    >>> found.facts["layers"], found.problems
    (3, [])
    """

    facts: dict[str, int | str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        width = max(map(len, self.facts), default=0) + 2
        lines = [
            f"{name + ':':{width}}{value:{',' if isinstance(value, int) else ''}}"
            for name, value in self.facts.items()
        ]
        lines += [f"note: {note}" for note in self.notes]
        lines += [f"problem: {problem}" for problem in self.problems] or ["No problem found."]
        return "\n".join(lines)


def check_prior(
    edgelist: Edgelist, features: Iterable[object] | None = None, *, cyclic: bool = False
) -> PriorCheck:
    """Describe a prior and its overlap with the data, and list every problem.

    Parameters
    ----------
    edgelist
        A DataFrame with columns ``source`` and ``target``, or a directed graph.
    features
        The measured names, such as ``table.columns``. Without them, only the prior is checked.
    cyclic
        Whether the prior is meant to have cycles. Otherwise they are a problem.

    Returns
    -------
    PriorCheck
        The counts, the problems and some notes. Print it to read them.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "P", "Q"], "target": ["P", "Q", "P"]})
    >>> found = kp.check_prior(edges)
    >>> found.facts["cycles"], len(found.problems)
    (1, 1)
    """
    found, edges = PriorCheck(), as_edges(edgelist)
    if isolated := isolated_nodes(edgelist):
        found.problems.append(f"The nodes {preview(isolated)} have no edge; prune removes them.")
    edges, signs = _merged(edges, found)
    graph = interior_graph(edges.sources, edges.targets)
    _check_shape(edges, signs, graph, cyclic, found)
    names = edges.names.tolist()
    if dates := excel_dates(names):
        found.problems.append(dates_hint(dates, "prior"))
    if alike := alike_names(names):
        found.notes.append(f"{preview(alike)} differ only in letter case, and are separate nodes.")
    if features is not None:
        _check_overlap(edges, graph, name_collection(features, "features"), cyclic, found)
    return found


def _merged(edges: Edges, found: PriorCheck) -> tuple[Edges, Indices | None]:
    """One row per edge, and the signs if there are any and they can be read."""
    distinct = edges
    if edges.has_repeats():
        again = edges.keys().duplicated()
        distinct, pairs = edges.take(~again), edges.pairs(again)
        found.problems.append(f"The prior repeats {preview(pairs)}; prune merges such rows.")
    if SIGN in edges.attributes:
        try:
            return distinct, edge_signs(edges if distinct is edges else merge_repeats(edges), SIGN)
        except PriorError as error:
            found.problems.append(str(error))
    return distinct, None


def _check_shape(
    edges: Edges, signs: Indices | None, graph: nx.DiGraph, cyclic: bool, found: PriorCheck
) -> None:
    facts, groups = found.facts, cycle_groups(graph)
    loops = edges.pairs(edges.sources == edges.targets)
    facts["nodes"], facts["edges"] = len(edges.names), len(edges.sources)
    facts["inputs"] = int(edges.parentless.sum())
    facts["outputs"] = int(edges.childless.sum())
    if signs is not None:
        facts["signs"] = count_signs(signs)
    facts["layers"] = facts["skip edges"] = "none, because of cycles"
    if not (groups or loops):
        layers = longest_path_layers(edges)
        facts["layers"] = int(layers.max()) + 1
        facts["skip edges"] = int((layers[edges.targets] - layers[edges.sources] > 1).sum())
    facts["cycles"], facts["self-loops"] = len(groups), len(loops)
    if groups:
        facts["nodes on cycles"] = sum(map(len, groups))
    fix = advice(
        "Remove such edges; or use <separate_nodes>, if one name stands for a factor and a gene; "
        "or pass `cyclic=True`, if the prior is for parse_adjacency."
    )
    if loops and not cyclic:
        found.problems.append(f"The prior has self-loops: {preview(loops)}. " + fix)
    if groups and not cyclic:
        largest = max(groups, key=len)
        members = edges.names[sorted(largest)].tolist()
        found.problems.append(f"The prior has cycles, such as among {preview(members)}. " + fix)


def _check_overlap(
    edges: Edges, graph: nx.DiGraph, features: list[str], cyclic: bool, found: PriorCheck
) -> None:
    starts, mismatch = measure_overlap(edges, features, graph)
    parentless = edges.parentless
    total, matched = int((parentless | starts).sum()), int(starts.sum())
    found.facts["features"] = len(features)
    found.facts["overlap"] = f"{matched:,} of {total:,} inputs ({matched / (total or 1):.1%})"
    if twice := repeated(features):
        found.problems.append(f"The data repeat {preview(twice)}. Keep one column for each name.")
    if mismatch.is_fatal:
        found.problems.append(mismatch.summary())
        return
    found.problems += [hint for hint in mismatch.damage if hint not in found.problems]
    found.notes += [hint for hint in mismatch.hints if hint not in mismatch.damage]
    codes = edges.find(features)
    computed = edges.names[edges.marks(codes[codes >= 0]) & ~parentless].tolist()
    if computed and not cyclic:
        found.problems.append(
            f"The data have {preview(computed)}, which the model would compute and never read. "
            + advice("Drop those columns, or use <separate_nodes>.")
        )

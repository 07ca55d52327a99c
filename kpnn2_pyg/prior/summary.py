"""A spec as a notebook shows it."""

from collections.abc import Iterable, Sequence
from html import escape

import numpy as np

from kpnn2_pyg.prior.edgelist.signs import count_signs
from kpnn2_pyg.registry import Indices, NameRegistry

_EXAMPLES = 3
_LONGEST_NAME = 40
_MOST_LAYERS = 20


def summary_html(title: str, registry: NameRegistry, labels: np.ndarray) -> str:
    """The counts, and a row per layer (or kind of node) with its best-connected members."""
    size, layers = registry.num_nodes, registry.layers
    fan_in = np.bincount(registry.targets, minlength=size)
    degrees = fan_in + np.bincount(registry.sources, minlength=size)
    kinds = {"inputs": registry.inputs, "hidden": registry.hidden, "outputs": registry.outputs}
    facts = [f"{len(nodes):,} {kind}" for kind, nodes in kinds.items()]
    facts.append(f"{registry.num_edges:,} edges")
    if skips := np.count_nonzero(layers[registry.targets] - layers[registry.sources] > 1):
        facts[-1] += f" ({skips:,} skip a layer)"
    if registry.signs.any():
        facts.append(f"signs: {count_signs(registry.signs)}")
    if registry.num_units > size:
        facts.append(f"{registry.num_units:,} units")

    header = ["Layer" if layers.any() else "Kind", "Nodes", "Edges in", "Most connected"]
    rows = [_row("th", header)]
    for name, nodes in _layers(registry) if registry.layout == "layered" else kinds.items():
        examples = labels[nodes[np.argsort(-degrees[nodes], kind="stable")[:_EXAMPLES]]]
        shown = "; ".join(map(_shortened, examples))
        rows.append(_row("td", [name, f"{len(nodes):,}", f"{fan_in[nodes].sum():,}", shown]))
    # The classes keep MathJax away from names with dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p><b>{title}</b>: {', '.join(facts)}</p><table>{''.join(rows)}</table>"
        f"<p><small>Fingerprint <code>{registry.fingerprint[:12]}</code></small></p></div>"
    )


def _layers(registry: NameRegistry) -> Iterable[tuple[str, Indices]]:
    last = int(registry.layers[-1])
    names = list(map(str, range(min(last + 1, _MOST_LAYERS))))
    if last >= _MOST_LAYERS:
        names[-1] += f" to {last}"
    starts = np.searchsorted(registry.layers, np.arange(1, len(names)))
    return zip(names, np.split(np.arange(registry.num_nodes), starts), strict=True)


def _shortened(name: str) -> str:
    too_long = len(name) > _LONGEST_NAME
    return name[: _LONGEST_NAME - 1].rstrip() + "\N{HORIZONTAL ELLIPSIS}" if too_long else name


def _row(tag: str, cells: Sequence[str]) -> str:
    sides = zip(cells, ("right", "right", "right", "left"), strict=True)
    parts = (f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>' for cell, side in sides)
    return f"<tr>{''.join(parts)}</tr>"

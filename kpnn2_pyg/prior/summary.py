"""A spec as a notebook shows it."""

from collections.abc import Iterable, Sequence
from html import escape

import numpy as np

from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices

_EXAMPLES = 3
_LONGEST_NAME = 40
_MOST_LAYERS = 20


def summary_html(spec: Spec) -> str:
    """The counts, and a row per layer (or kind of node) with its best-connected members."""
    registry = spec.registry
    size, layers, labels = registry.num_nodes, registry.layers, spec.labels.to_numpy()
    fan_in = np.bincount(registry.targets, minlength=size)
    degrees = fan_in + np.bincount(registry.sources, minlength=size)
    facts = [
        f"{len(spec.input_nodes):,} inputs",
        f"{len(spec.hidden_nodes):,} hidden",
        f"{len(spec.output_nodes):,} outputs",
        f"{registry.num_edges:,} edges",
    ]
    if skips := np.count_nonzero(layers[registry.targets] - layers[registry.sources] > 1):
        facts[-1] += f" ({skips:,} skip a layer)"
    if registry.signs.any():
        down, free, up = np.bincount(registry.signs + 1, minlength=3)
        facts.append(f"signs: {up:,} positive, {down:,} negative, {free:,} unknown")
    if registry.num_units > size:
        facts.append(f"{registry.num_units:,} units")

    rows = [
        _row("th", ["Layer" if layers.any() else "Kind", "Nodes", "Edges in", "Most connected"])
    ]
    for name, nodes in _parts(spec):
        examples = labels[nodes[np.argsort(-degrees[nodes], kind="stable")[:_EXAMPLES]]]
        shown = "; ".join(map(_shortened, examples))
        rows.append(_row("td", [name, f"{len(nodes):,}", f"{fan_in[nodes].sum():,}", shown]))
    # The classes keep MathJax away from names with dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p><b>{type(spec).__name__}</b>: {', '.join(facts)}</p><table>{''.join(rows)}</table>"
        f"<p><small>Fingerprint <code>{spec.fingerprint[:12]}</code></small></p></div>"
    )


def _parts(spec: Spec) -> Iterable[tuple[str, Indices]]:
    registry = spec.registry
    if spec.layout != "layered":
        hidden = registry.positions(spec.hidden_nodes)
        return [("inputs", registry.inputs), ("hidden", hidden), ("outputs", registry.outputs)]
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

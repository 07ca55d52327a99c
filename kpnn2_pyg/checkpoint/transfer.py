"""Move trained weights onto a revised prior, by name."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from kpnn2_pyg.errors import CheckpointError
from kpnn2_pyg.nn.base.constraints import evaluating, solve
from kpnn2_pyg.nn.base.wrapped import assign, assignable, current, stored
from kpnn2_pyg.nn.linear.sparse import SparseLinear
from kpnn2_pyg.nn.linear.weights import live_weights, named_layers
from kpnn2_pyg.nn.stack.mixing import ChannelMix
from kpnn2_pyg.nn.stack.model import HopStack
from kpnn2_pyg.prior.slots import Slots
from kpnn2_pyg.registry import Indices, NameRegistry

# What the stored values act as, once constraints and wrappers have had their say.
_Acting = Callable[[Tensor], Tensor]
# A module, the name of one of its tensors, and the value to give it.
_Write = tuple[nn.Module, str, Tensor]
_NORM_STATE = ("weight", "bias", "running_mean", "running_var")


@dataclass(frozen=True, repr=False, eq=False)
class TransferReport:
    """What `transfer_weights` did. Printing it gives the counts.

    Attributes
    ----------
    kept, new, resized, dropped : DataFrame
        ``source`` and ``target`` of the edges whose weights were all copied, not copied, partly
        copied (a node's width changed), and left behind. An edge whose sign or constraint rules
        out its old weight is both dropped and new.
    untouched : tuple of str
        The new model's other parameters, such as heads. Their positions have no names, so they
        were not copied.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H"], "target": ["H", "H", "Y"]})
    >>> old = kp.HopStack(kp.parse_layered(edges))
    >>> new = kp.HopStack(kp.parse_layered(edges.replace("b", "c")))
    >>> kp.transfer_weights(old, new)
    Edges: 2 kept, 1 new, 0 resized, 1 dropped. Other parameters not copied: 0.
    """

    kept: pd.DataFrame
    new: pd.DataFrame
    resized: pd.DataFrame
    dropped: pd.DataFrame
    untouched: tuple[str, ...]

    def __repr__(self) -> str:
        return (
            f"Edges: {len(self.kept):,} kept, {len(self.new):,} new, {len(self.resized):,} "
            f"resized, {len(self.dropped):,} dropped. Other parameters not copied: "
            f"{len(self.untouched):,}."
        )


class _NamedHop(NamedTuple):
    name: str
    layer: SparseLinear
    slots: Slots
    norm: nn.Module | None
    mix: ChannelMix | None

    def units(self) -> tuple[Indices, Indices]:
        sources, targets = self.layer.slot_columns()
        return self.slots.source_axis[sources], self.slots.target_axis[targets]

    def per_unit(self, kind: str) -> tuple[Any, str] | None:
        """The module and name of a tensor with a value per unit, if this part has it."""
        module, name = (self.layer, "bias") if kind == "layer" else (self.norm, kind)
        return None if getattr(module, name, None) is None else (module, name)


def transfer_weights(old_model: nn.Module, new_model: nn.Module) -> TransferReport:
    """Copy each edge's weight and each node's bias, batch norm and channel weights, by name.

    New edges and nodes keep their initial values. Models with several networks are paired by
    module name if the names agree, and otherwise in order.

    Parameters
    ----------
    old_model
        The trained model. It is left as it was.
    new_model
        A model of the revised prior. It is changed in place.

    Returns
    -------
    TransferReport
        The edges that were kept, new, resized and dropped.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H"], "target": ["H", "H", "Y"]})
    >>> old = kp.HopStack(kp.parse_layered(edges))
    >>> new = kp.HopStack(kp.parse_layered(edges.replace("b", "c")))
    >>> kp.transfer_weights(old, new).kept.to_numpy().tolist()
    [['a', 'H'], ['H', 'Y']]
    """
    old_networks, new_networks = _networks(old_model), _networks(new_model)
    if len(old_networks) != len(new_networks):
        raise CheckpointError(
            f"The old model has {len(old_networks)} named networks and the new one "
            f"{len(new_networks)}. Transfer between the submodules that correspond."
        )
    if len(old_networks) > 1 and old_networks.keys() == new_networks.keys():
        old_networks = {name: old_networks[name] for name in new_networks}
    writes: list[_Write] = []
    tables: dict[str, list[pd.DataFrame]] = defaultdict(list)
    with torch.no_grad(), evaluating(old_model), evaluating(new_model):
        for old, new in zip(old_networks.values(), new_networks.values(), strict=True):
            old_registry, new_registry = old[0].slots.spec.registry, new[0].slots.spec.registry
            moved = _unit_map(old_registry, new_registry)
            used, filled = _plan_weights(old, new, moved, writes)
            writes += _plan_units(old, new, moved)
            if old[0].mix is not None and new[0].mix is not None:
                writes.append((new[0].mix, "weight", _mix_weight(old[0].mix, new[0].mix)))
            for status, table in _edge_tables(old, used, new, filled).items():
                tables[status].append(table)
        for module, name, value in writes:
            assign(module, name, value)
    written = {id(part) for module, name, _ in writes for part in stored(module, name)}
    return TransferReport(
        **{status: pd.concat(parts, ignore_index=True) for status, parts in tables.items()},
        untouched=tuple(n for n, p in new_model.named_parameters() if id(p) not in written),
    )


def _networks(model: nn.Module) -> dict[str, list[_NamedHop]]:
    """The model's layers, grouped so that each group holds a hop of one prior at most once.

    A group goes by the name of its first layer.
    """
    layers = list(named_layers(model))
    norms = {
        hop: norm
        for stack in model.modules()
        if isinstance(stack, HopStack) and stack.norms is not None
        for hop, norm in zip(stack.hops, stack.norms, strict=True)
        if isinstance(norm, nn.BatchNorm1d)
    }
    mixes = {s.hops[0]: s.mix for s in model.modules() if isinstance(s, HopStack)}
    seen: Counter[object] = Counter()
    networks = defaultdict(list)
    for name, layer, slots in layers:
        family = slots.spec.fingerprint, slots.transposed
        hop = family, (slots.source_axis if slots.transposed else slots.target_axis)[0]
        part = _NamedHop(name, layer, slots, norms.get(layer), mixes.get(layer))
        networks[family, seen[hop]].append(part)
        seen[hop] += 1
    groups = sorted(networks.values(), key=lambda parts: parts[0].slots.transposed)
    return {parts[0].name: parts for parts in groups}


def _unit_map(old: NameRegistry, new: NameRegistry) -> Indices:
    """For each old unit, the new unit of the same name and number, or -1."""
    nodes, numbers = old.owners(np.arange(old.num_units))
    found = new.find(old.names)[nodes]
    return np.where((found >= 0) & (numbers < new.widths[found]), new.offsets[found] + numbers, -1)


def _match(old_keys: Indices, new_keys: list[Indices]) -> tuple[Tensor, ...]:
    """For each key of each new part, the last position of the same old key, or -1."""
    order, wanted = np.argsort(old_keys, kind="stable"), np.concatenate(new_keys)
    found = order[np.searchsorted(old_keys[order], wanted, side="right") - 1]
    matches = torch.from_numpy(np.where(old_keys[found] == wanted, found, -1))
    return matches.split(list(map(len, new_keys)))


def _plan_weights(
    old: list[_NamedHop], new: list[_NamedHop], moved: Indices, writes: list[_Write]
) -> tuple[np.ndarray, np.ndarray]:
    """Queue the new weights. Returns which old slots were used and which new ones filled."""
    size = new[0].slots.spec.registry.num_units
    sources, targets = moved[np.concatenate([part.units() for part in old], axis=1)]
    old_keys = np.where((sources >= 0) & (targets >= 0), targets * size + sources, -1)
    raw = torch.cat([p.layer.slot_values(assignable(p.layer, "weight")).cpu() for p in old])
    effective = torch.cat([live_weights(part.layer).cpu() for part in old])
    matches = _match(old_keys, [t * size + s for s, t in (part.units() for part in new)])
    used, filled = np.zeros(len(old_keys), dtype=bool), []
    for part, found in zip(new, matches, strict=True):
        weight, done = _fit_weight(part.layer, raw[found], effective[found], found >= 0)
        writes.append((part.layer, "weight", weight))
        filled.append(done.cpu().numpy())
        used[found.numpy()[filled[-1]]] = True
    return used, np.concatenate(filled)


def _fit_weight(
    layer: SparseLinear, raw: Tensor, effective: Tensor, matched: Tensor
) -> tuple[Tensor, Tensor]:
    """A value to assign to ``weight`` that acts like the old one wherever it can, and where."""
    whole = assignable(layer, "weight").clone()

    def acting(values: Tensor) -> Tensor:
        with _tried(layer, "weight", layer.from_slot_values(values, whole)):
            return live_weights(layer).clone()

    values, done = _fit(acting, layer.slot_values(whole), raw, effective, matched)
    return layer.from_slot_values(values, whole), done


def _fit_tensor(
    module: nn.Module, name: str, raw: Tensor, effective: Tensor, matched: Tensor
) -> Tensor:
    """A value to assign so that the attribute is ``effective`` wherever it is ``matched``."""

    def acting(values: Tensor) -> Tensor:
        with _tried(module, name, values), evaluating(module):
            return current(module, name).clone()

    values, done = _fit(acting, assignable(module, name).clone(), raw, effective, matched)
    if not torch.equal(done.cpu(), matched.cpu()):
        raise CheckpointError(
            f"The `{name}` of a new {type(module).__name__} is parametrized so that it cannot take "
            "its old values. Transfer the weights first, and then register the parametrization."
        )
    return values


def _fit(
    acting: _Acting, values: Tensor, raw: Tensor, effective: Tensor, matched: Tensor
) -> tuple[Tensor, Tensor]:
    """``values``, changed so that they act as ``effective`` where they can; and where that is."""
    wanted, matched = effective.to(values), matched.to(values.device)
    tolerance = 32 * max(torch.finfo(kind).eps for kind in (values.dtype, effective.dtype))
    floor = torch.finfo(values.dtype).tiny

    def fitting(trial: Tensor) -> Tensor:
        return torch.isclose(acting(trial), wanted, tolerance, floor, equal_nan=True) & matched

    done = torch.zeros_like(matched)
    for candidate in (raw.to(values), wanted, None):
        # Searching is slow, so it comes last.
        candidate = solve(acting, wanted, wanted) if candidate is None else candidate
        trial = torch.where(matched & ~done, candidate, values)
        fits = fitting(trial) & ~done
        values, done = torch.where(fits, trial, values), done | fits
        if torch.equal(done, matched):
            break
    # A map that is not elementwise may have moved earlier values again.
    return values, done & fitting(values)


@contextmanager
def _tried(module: nn.Module, name: str, value: Tensor) -> Iterator[None]:
    """The module with another value for a while. Its own wrappers and overrides then act on it."""
    parts = stored(module, name)
    before, shown = [part.clone() for part in parts], vars(module).get(name)
    try:
        assign(module, name, value)
        yield
    finally:
        for part, old in zip(parts, before, strict=True):
            part.copy_(old)
        if shown is not None:
            vars(module)[name] = shown


def _plan_units(old: list[_NamedHop], new: list[_NamedHop], moved: Indices) -> Iterator[_Write]:
    """The new biases and batch-norm state."""
    for kind in ("layer", *_NORM_STATE):
        givers = [(p, place) for p in old if (place := p.per_unit(kind)) is not None]
        takers = [(p, place) for p in new if (place := p.per_unit(kind)) is not None]
        if not givers or not takers:
            continue
        old_keys = np.concatenate([_unit_keys(p, moved) for p, _ in givers])
        matches = _match(old_keys, [_unit_keys(p, None) for p, _ in takers])
        raw = torch.cat([assignable(*place).cpu() for _, place in givers])
        effective = torch.cat([current(*place).cpu() for _, place in givers])
        for (_, place), found in zip(takers, matches, strict=True):
            yield *place, _fit_tensor(*place, raw[found], effective[found], found >= 0)


def _mix_weight(old: ChannelMix, new: ChannelMix) -> Tensor:
    """By input node and channel."""
    before, after = old.table(), new.table()
    rows = torch.from_numpy(before.index.get_indexer(after.index))[:, None]
    columns = torch.from_numpy(before.columns.get_indexer(after.columns))
    raw, effective = (read(old, "weight").cpu()[rows, columns] for read in (assignable, current))
    return _fit_tensor(new, "weight", raw, effective, (rows >= 0) & (columns >= 0))


def _unit_keys(part: _NamedHop, moved: Indices | None) -> Indices:
    """A key per output unit. Several transposed hops feed one unit, so theirs name the layer."""
    slots = part.slots
    units = slots.target_axis if moved is None else moved[slots.target_axis]
    if not slots.transposed:
        return units
    registry = slots.spec.registry
    layer = registry.layers[registry.owners(slots.source_axis[:1])[0][0]]
    return np.where(units >= 0, units + (layer << 32), -1)


def _edge_tables(
    old: list[_NamedHop], used: np.ndarray, new: list[_NamedHop], filled: np.ndarray
) -> dict[str, pd.DataFrame]:
    old_edges, old_share = _share_by_edge(old, used)
    new_edges, new_share = _share_by_edge(new, filled)
    narrowed = pd.MultiIndex.from_frame(old_edges[old_share < 1])
    whole = (new_share == 1) & ~pd.MultiIndex.from_frame(new_edges).isin(narrowed)
    return {
        "kept": new_edges[whole],
        "new": new_edges[new_share == 0],
        "resized": new_edges[(new_share > 0) & ~whole],
        "dropped": old_edges[old_share == 0],
    }


def _share_by_edge(parts: list[_NamedHop], flags: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """The named edges of a network, and the share of each one's slots that is flagged."""
    registry = parts[0].slots.spec.registry
    sources, targets = registry.owners(np.concatenate([p.units() for p in parts], axis=1))[0]
    keys, edge = np.unique(targets * registry.num_nodes + sources, return_inverse=True)
    target_names, source_names = map(registry.names_at, np.divmod(keys, registry.num_nodes))
    table = pd.DataFrame({"source": source_names, "target": target_names})
    return table, np.bincount(edge, flags) / np.bincount(edge)

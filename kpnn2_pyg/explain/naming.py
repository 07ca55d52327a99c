"""Putting node names on a tensor of scores."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from kpnn2_pyg.arguments import check_choice, is_ordered, optional
from kpnn2_pyg.data.axes import are_axis_names, labelled
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, brief, preview
from kpnn2_pyg.prior.hop import Hop
from kpnn2_pyg.prior.layered import check_hop, check_layer
from kpnn2_pyg.prior.spec import Spec, registry_of
from kpnn2_pyg.registry import Indices, NameRegistry


def map_node_attributions(
    attributions: Tensor | Sequence[Tensor],
    spec: Spec | NameRegistry,
    layer: int | None = None,
    *,
    hop_input: Hop | None = None,
    hop_output: Hop | None = None,
    axis: str | None = None,
    nodes: Iterable[object] | None = None,
    dims: Sequence[str] | None = None,
    coords: Mapping[str, ArrayLike] | None = None,
) -> xr.DataArray:
    """Label a tensor's node axis. The values are a detached CPU copy.

    Parameters
    ----------
    attributions
        ``[node]`` or ``[observation, node]``; a list of them is stacked along ``step``.
    spec
        The parsed prior, or its registry.
    layer, hop_input, hop_output, axis, nodes
        Exactly one says what the node axis is: a layer; a hop's input or output; ``"inputs"``,
        ``"outputs"`` or ``"nodes"`` (all of them); or listed names. An adjacency spec defaults to
        all. Only the width can be checked, so prefer ``axis="nodes"``, which no layer shares.
    dims, coords
        Names for all axes, one of them ``"node"``, and labels for the others.

    Returns
    -------
    DataArray
        ``node`` has one entry per unit, with its ``layer``; its ``label``, if the spec has
        labels; and its ``unit``, if nodes are wide. A dim of either name takes its place.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
    >>> scores = kp.map_node_attributions(torch.tensor([[0.5, 2.0]]), spec, axis="inputs")
    >>> scores.sel(node="b").item()
    2.0
    """
    registry = registry_of(spec)
    units = _selected_units(
        registry, layer=layer, hop_input=hop_input, hop_output=hop_output, axis=axis, nodes=nodes
    )
    values = _as_array(attributions)
    names = _dimensions(dims, values.ndim, stacked=not isinstance(attributions, Tensor))
    sizes = dict(zip(names, values.shape, strict=True))
    if sizes["node"] != len(units):
        raise AlignmentError(
            f"The node axis has {sizes['node']:,} entries, but the selected axis of the prior has "
            f"{len(units):,} units. Select the layer, hop or axis that the tensor came from."
        )
    others = _other_coords(coords, sizes)
    samples = getattr(spec, "sample_id", None)
    if isinstance(samples, list) and len(samples) == sizes.get("observation"):
        others.setdefault("observation", np.array(samples, dtype=object))
    owners, numbers = registry.owners(units)
    about = _about(spec, owners)
    if registry.num_units > registry.num_nodes:
        about["unit"] = numbers
    return labelled(values, names, {**others, "node": registry.names_at(owners)}, **about)


def _about(spec: Spec | NameRegistry, nodes: Indices) -> dict[str, np.ndarray]:
    registry, labels = registry_of(spec), spec.label_array if isinstance(spec, Spec) else None
    about = {} if labels is None else {"label": labels[nodes]}
    return about | {"layer": registry.layers[nodes]} if registry.layout == "layered" else about


def final_nodes(registry: NameRegistry) -> Indices:
    """The positions of the outputs that feed no other node."""
    feeds = np.zeros(registry.num_nodes, dtype=bool)
    feeds[registry.sources[registry.sources != registry.targets]] = True
    return registry.outputs[~feeds[registry.outputs]]


def scored_nodes(registry: NameRegistry) -> Indices:
    """The positions of the input and hidden nodes, and of the outputs that feed others."""
    return np.setdiff1d(np.arange(registry.num_nodes), final_nodes(registry))


def name_scored_nodes(scores: Tensor, spec: Spec | NameRegistry, samples: pd.Index) -> xr.DataArray:
    """From ``[samples, nodes]``, the input and hidden nodes by name."""
    nodes = scored_nodes(registry := registry_of(spec))
    labels = {"observation": np.asarray(samples), "node": registry.names_at(nodes)}
    return labelled(_as_array(scores)[:, nodes], list(labels), labels, **_about(spec, nodes))


def _selected_units(registry: NameRegistry, **selectors: Any) -> Indices:
    given = {name: value for name, value in selectors.items() if value is not None}
    layered = registry.layout == "layered"
    allowed = list(selectors)[0 if layered else 3 :]
    if not layered and not given:
        given = {"axis": "nodes"}
    if len(given) != 1 or not set(given) <= set(allowed):
        raise Kpnn2Error(
            f"Say what the node axis is with exactly one of {preview(allowed)}; got "
            f"{preview(list(given)) or 'none'}."
        )
    ((selector, value),) = given.items()
    if selector == "layer":
        return registry.units(registry.layer_positions(check_layer(registry, value)))
    if selector == "nodes":
        return registry.units(registry.positions(value))
    if selector != "axis":
        slots = check_hop(registry, value).slots
        return slots.source_axis if selector == "hop_input" else slots.target_axis
    every = np.arange(registry.num_nodes)
    axes = {"inputs": registry.inputs, "outputs": registry.outputs, "nodes": every}
    check_choice(value, "axis", *axes)
    return registry.units(axes[value])


def _as_array(attributions: Any) -> np.ndarray:
    steps = attributions if isinstance(attributions, list | tuple) else [attributions]
    if not steps or not all(isinstance(step, Tensor) and step.dim() for step in steps):
        raise Kpnn2Error(
            "`attributions` must be a tensor with a node axis, or a non-empty list of them. "
            "Convert an array with torch.as_tensor."
        )
    if len(shapes := list(dict.fromkeys(tuple(step.shape) for step in steps))) > 1:
        raise Kpnn2Error(
            f"The listed tensors have different shapes, {preview(shapes)}. Label each on its own."
        )
    values = torch.stack([step.detach().cpu() for step in steps])
    array = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    return array if steps is attributions else array[0]


def _dimensions(dims: Any, count: int, stacked: bool) -> list[str]:
    if dims is None and count - stacked <= 2:
        return ["step"] * stacked + ["observation", "node"][stacked - count :]
    if not are_axis_names(dims, count, "node") or "layer" in list(dims):
        raise Kpnn2Error(
            f"`dims` must list {count} different names, one per axis, with 'node' among them and "
            f"without 'layer'; got {brief(dims)}."
        )
    return list(dims)


def _other_coords(coords: object, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    labels, others = {}, [dim for dim in sizes if dim != "node"]
    for dim, given in (optional(coords, Mapping, "coords") or {}).items():  # type: ignore[type-abstract]
        if dim not in others:
            raise Kpnn2Error(f"`coords` labels {brief(dim)}, but may label only {preview(others)}.")
        values = given.numpy(force=True) if isinstance(given, Tensor) else given
        if not is_ordered(values):
            raise Kpnn2Error(f"coords[{dim!r}] must be a list of labels, not {brief(values)}.")
        values = values if hasattr(values, "__array__") else list(values)
        labels[dim] = pd.Index(values, tupleize_cols=False).to_numpy(copy=True)
        if len(values) != sizes[dim]:
            raise AlignmentError(
                f"coords[{dim!r}] has {len(values):,} labels for {sizes[dim]:,} entries."
            )
    return labels

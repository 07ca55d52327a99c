"""The axes of what goes into an attention layer, and the names of the weights that come out."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kpnn2_pyg.arguments import is_ordered, repeated
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, brief
from kpnn2_pyg.nn.base.wiring import Wiring
from kpnn2_pyg.nn.linear.sparse import unless_dense_float
from kpnn2_pyg.prior.slots import Slots

if TYPE_CHECKING:
    import xarray as xr


def check_tokens(x: Tensor, argument: str, embed_dim: int) -> Tensor:
    if found := unless_dense_float(x):
        raise Kpnn2Error(
            f"`{argument}` must be a dense floating-point tensor, not {found}. Call "
            "layer(query, key, value), layer(x, edge_index) or layer(data)."
        )
    if x.dim() < 2 or x.shape[-1] != embed_dim:
        raise Kpnn2Error(
            f"`{argument}` must be [..., tokens, {embed_dim}], not {list(x.shape)}. Embed each "
            f"node in {embed_dim} channels first."
        )
    return x


def batch_major(x: Tensor, argument: str, tokens: int, embed_dim: int, batch_first: bool) -> Tensor:
    """``x`` as ``[..., tokens, embed_dim]``."""
    given = x = check_tokens(x, argument, embed_dim)
    if not batch_first and x.dim() == 3:
        x = x.transpose(0, 1)
    if x.shape[-2] != tokens or (not batch_first and x.dim() > 3):
        layout = f"..., {tokens}" if batch_first else f"{tokens}, batch"
        raise Kpnn2Error(
            f"With batch_first={batch_first}, `{argument}` must be [{layout}, {embed_dim}] or "
            f"[{tokens}, {embed_dim}], one token per unit, not {list(given.shape)}."
        )
    return x


def check_padding(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != shape:
        found = f"{mask.dtype} {list(mask.shape)}" if isinstance(mask, Tensor) else brief(mask)
        raise Kpnn2Error(
            f"`key_padding_mask` must be a bool tensor {list(shape)}, True for each key to "
            f"ignore, not {found}."
        )
    return mask


def weight_axes(
    weights: Tensor, dims: Sequence[str] | None, batch_first: bool, sizes: dict[str, int]
) -> list[str]:
    """The name of each axis: ``dims``, or else what `forward` returns for one batch axis."""
    count = weights.dim()
    if dims is None and 1 <= count <= 3:
        batched = ["observation", "edge"] if batch_first else ["edge", "observation"]
        dims = ["edge"] if count == 1 else [*batched, "head"][:count]
        other = {2: ["edge", "head"], 3: ["batch", "observation", "edge"] if batch_first else None}
        if (rival := other.get(count)) and _fits(weights, rival, sizes):
            raise Kpnn2Error(
                f"Weights of shape {list(weights.shape)} may be {rival}, while {count} axes "
                f"usually mean {dims}. Say which with `dims`."
            )
    names = list(dims) if dims is not None and is_ordered(dims) else []
    texts = all(isinstance(name, str) for name in names)
    if len(names) != count or not texts or repeated(names) or "edge" not in names:
        raise Kpnn2Error(
            f"`dims` must list {count} different names, one per axis, with 'edge' among them; "
            f"got {brief(dims)}."
        )
    if not _fits(weights, names, sizes):
        raise AlignmentError(
            f"Weights of shape {list(weights.shape)} do not fit the axes {names}: this layer has "
            f"{sizes['edge']:,} slots and {sizes['head']} heads. Label them with the layer that "
            "returned them, and name other axes with `dims`."
        )
    return names


def _fits(weights: Tensor, dims: Sequence[str], sizes: dict[str, int]) -> bool:
    return all(sizes.get(dim, size) == size for dim, size in zip(dims, weights.shape, strict=True))


def name_slots(weights: Tensor, dims: list[str], wiring: Wiring, slots: Slots) -> "xr.DataArray":
    """A detached copy of ``weights`` with the names of each slot's ends."""
    import xarray as xr

    registry = slots.spec.registry
    sizes = zip(dims, weights.shape, strict=True)
    coords: dict[str, Any] = {dim: np.arange(size) for dim, size in sizes if dim != "edge"}
    ends = {
        "source": registry.owners(slots.source_axis[wiring.sources]),
        "target": registry.owners(slots.target_axis[wiring.targets]),
    }
    wide = any(units.any() for _, units in ends.values())
    for end, (nodes, units) in ends.items():
        coords[end] = "edge", registry.names_at(nodes)
        if wide:
            coords[f"{end}_unit"] = "edge", units
    dtype = torch.promote_types(weights.dtype, torch.float32)
    values = weights.detach().to("cpu", dtype, copy=True).numpy()
    return xr.DataArray(values, dims=dims, coords=coords, name="attention")

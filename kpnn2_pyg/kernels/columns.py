"""Choose entries by the constant indices of a layer: columns, rows, or weights in another order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import handle_torch_function, has_torch_function

from kpnn2_pyg.kernels.plan import index_tensor
from kpnn2_pyg.kernels.resident import resident


def take(x: Tensor, dim: int, index: Tensor | None) -> Tensor:
    """The listed entries along an axis; all of them for None."""
    return x if index is None else x.index_select(dim, resident(index, x.device))


def join_columns(tensors: Sequence[Tensor], columns: Sequence[Tensor | None]) -> Tensor:
    """Tensors alike in all but their last axis, cut to ``columns`` and concatenated."""
    if len(tensors) == 1 and columns[0] is None:
        return tensors[0]
    # `node_attributions` follows a model's calls, and must see this as one.
    if not is_compiling() and has_torch_function(tensors):
        return handle_torch_function(join_columns, tensors, tensors, columns)
    pieces = [
        x if chosen is None else x.gather(-1, _for_each_row(chosen, x))
        for x, chosen in zip(tensors, columns, strict=True)
    ]
    return torch.cat(pieces, -1) if len(pieces) > 1 else pieces[0]


def spread_columns(piece: Tensor, chosen: Tensor | None, width: int) -> Tensor:
    """``piece`` in the chosen columns of a tensor of zeros."""
    if chosen is None:
        return piece
    zeros = piece.new_zeros((*piece.shape[:-1], width))
    return zeros.scatter(-1, _for_each_row(chosen, piece), piece)


def _for_each_row(chosen: Tensor, like: Tensor) -> Tensor:
    return resident(chosen, like.device).expand(*like.shape[:-1], -1)


class Permutation(NamedTuple):
    """``order`` lists the old positions in the new order, and ``places`` the reverse."""

    order: Tensor
    places: Tensor

    @classmethod
    def of(cls, order: np.ndarray) -> "Permutation | None":
        """None if nothing moves."""
        if (order[1:] > order[:-1]).all():
            return None
        places = np.empty(len(order), dtype=np.int32)
        places[order] = np.arange(len(order), dtype=np.int32)
        return cls(index_tensor(order), torch.from_numpy(places))


def permuted(values: Tensor, permutation: Permutation | None) -> Tensor:
    """``values`` with their last axis in the new order."""
    if permutation is None:
        return values
    if values.shape[-1] != (count := permutation.order.shape[0]):
        raise RuntimeError(f"Expected {count} weights, but got shape {tuple(values.shape)}.")
    return take(values, -1, permutation.order)


def unpermuted(values: Tensor, permutation: Permutation | None) -> Tensor:
    return values if permutation is None else take(values, -1, permutation.places)

"""A graph's pairs of neighbours, prepared once for the attention kernels."""

from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.compiler import is_compiling

from kpnn2_pyg.errors import AlignmentError
from kpnn2_pyg.graph import remembered
from kpnn2_pyg.kernels.attention.segments import Csr
from kpnn2_pyg.kernels.resident import kept_if_captured
from kpnn2_pyg.pyg_private import is_transformed

_FIX = "Take all three from cx.to_data(rank, x), or from a batch of those."


class Pairs(NamedTuple):
    """Pairs sorted by target. Both branches form one graph, on rows ``2 * simplex + edge_type``.

    Attributes
    ----------
    branches, simplices : Csr
        The pairs between those rows, and the same pairs between simplices.
    order : Tensor or None
        The caller's position of each pair; None if they came sorted.
    bound : Tensor
        Per simplex, the largest absolute row sum of its connected part of the Laplacian.
        That bounds the part's eigenvalues, whatever else is in the batch.
    """

    edge_index: Tensor
    branches: Csr
    simplices: Csr
    order: Tensor | None
    bound: Tensor


def prepare(edge_index: Tensor, edge_type: Tensor, edge_weight: Tensor, size: int) -> Pairs:
    """The pairs among ``size`` simplices. They are kept for as long as ``edge_index`` is."""
    given = edge_index, edge_type, edge_weight
    if not (
        all(isinstance(tensor, Tensor) for tensor in given)
        and edge_type.dim() == 1
        and edge_index.shape == (2, *edge_type.shape)
        and edge_weight.shape == edge_type.shape
        and not (edge_index.is_floating_point() or edge_type.is_floating_point())
    ):
        raise AlignmentError(
            "The layer needs integer tensors `edge_index` [2, pairs] and `edge_type` [pairs], and "
            f"`edge_weight` [pairs], in that order. {_FIX}"
        )
    if is_compiling() or is_transformed() or edge_index.is_meta:
        return _assemble(*_arrange_op(edge_index, edge_type, edge_weight.detach(), size))
    return kept_if_captured(_kept(edge_index, edge_type, edge_weight, size)[0], edge_index.device)


def _kept(*given: Any) -> tuple[Pairs, list[Tensor], Any]:
    edge_index, *others, size = given

    def compute() -> tuple[Pairs, list[Tensor], Any]:
        arrays, in_order = _arrange(*given)
        parts = [torch.from_numpy(array).to(edge_index.device) for array in arrays]
        pairs = _assemble(*parts)
        # Holding the others keeps their ids from being used again.
        return pairs._replace(order=None) if in_order else pairs, parts, others

    if any(tensor.is_inference() for tensor in others):
        return compute()
    return remembered(edge_index, (size, *((id(t), t._version) for t in others)), compute)


def _assemble(*parts: Tensor) -> Pairs:
    rows, ptr, by_source, source_ptr, order, bound = parts
    branches = Csr(rows[0], rows[1], ptr, by_source, source_ptr)
    ends, starts = rows >> 1, [p[::2].contiguous() for p in (ptr, source_ptr)]
    simplices = Csr(ends[0], ends[1], starts[0], by_source, starts[1])
    return Pairs(rows, branches, simplices, order, bound)


def _arrange(
    edge_index: Tensor, edge_type: Tensor, edge_weight: Tensor, size: int
) -> tuple[list[np.ndarray], bool]:
    """The arrays for `_assemble`, and whether the pairs came sorted."""
    from scipy.sparse import csgraph

    ends, types = (t.as_subclass(Tensor).long().numpy(force=True) for t in (edge_index, edge_type))
    weights = edge_weight.detach().cpu().double().numpy()
    if len(types) and not (0 <= ends.min() <= ends.max() < size):
        raise AlignmentError(
            f"`edge_index` reaches row {ends.max() if ends.min() >= 0 else ends.min():,}, but `x` "
            f"has {size:,} simplices. Give `x` one row per simplex of the graph's rank."
        )
    if len(types) and not (0 <= types.min() <= types.max() <= 1 and np.isfinite(weights).all()):
        raise AlignmentError(
            f"`edge_type` must be 0 (down) or 1 (up), and `edge_weight` must be finite. {_FIX}"
        )
    rows = np.ascontiguousarray(2 * ends + types)
    in_order = bool((rows[1, 1:] >= rows[1, :-1]).all())
    order, ptr = _grouped(rows[1], 2 * size)
    if not in_order:
        rows, weights = rows.take(order, axis=1), weights[order]
    entries = weights, (rows[0] >> 1).astype(np.int32), ptr[::2].astype(np.int32)
    laplacian = scipy.sparse.csr_array(entries, shape=(size, size)).tocsc()
    laplacian.sum_duplicates()
    # The pattern is symmetric, so its strong components are its parts; they need no transpose.
    count, parts = csgraph.connected_components(laplacian.T, connection="strong")
    bounds = np.zeros(count)
    np.maximum.at(bounds, parts, np.bincount(laplacian.indices, np.abs(laplacian.data), size))
    bound = np.where(bounds > 0, bounds, 1).astype(np.float32)[parts]
    return [rows, ptr, *_grouped(rows[0], 2 * size), order, bound], in_order


def _grouped(rows: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A stable order by row and where each row starts, by SciPy's counting sort."""
    entries = np.ones(len(rows), dtype=bool), rows, np.arange(len(rows) + 1)
    matrix = scipy.sparse.csc_array(entries, shape=(size, len(rows))).tocsr()
    return matrix.indices.astype(np.int64, copy=False), matrix.indptr.astype(np.int64, copy=False)


# It reads its arguments on the host, which the compiler's own CUDA graphs cannot hold.
@torch.library.custom_op(
    "kpnn2_pyg::arrange_pairs", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _arrange_op(
    edge_index: Tensor, edge_type: Tensor, edge_weight: Tensor, size: int
) -> list[Tensor]:
    return [part.clone() for part in _kept(edge_index, edge_type, edge_weight, size)[1]]


@_arrange_op.register_fake
def _(edge_index: Tensor, edge_type: Tensor, edge_weight: Tensor, size: int) -> list[Tensor]:
    count = edge_type.shape[0]
    shapes = (2, count), (2 * size + 1,), (count,), (2 * size + 1,), (count,)
    indices = [edge_index.new_empty(shape, dtype=torch.int64) for shape in shapes]
    return [*indices, edge_index.new_empty(size, dtype=torch.float32)]

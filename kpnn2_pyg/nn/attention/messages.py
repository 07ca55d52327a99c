"""Attention over a wiring as message passing: everything between the projections."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.typing import OptTensor

from kpnn2_pyg.kernels.attention.segments import Csr, pair_dots, segment_softmax, segment_sum
from kpnn2_pyg.kernels.attention.steps import (
    edge_dots,
    edge_mix,
    edge_softmax,
    has_attention_kernel,
)
from kpnn2_pyg.kernels.columns import permuted, take
from kpnn2_pyg.kernels.resident import resident
from kpnn2_pyg.nn.base.overrides import has_own_fused_step, has_own_messages, has_own_steps
from kpnn2_pyg.nn.base.wiring import Wiring
from kpnn2_pyg.pyg_private import Explainable, is_forward_mode, is_transformed


class AttentionMessages(Explainable):
    """Weighs and mixes tokens ``[nodes, samples, heads, channels]``.

    Edge values are ``[slots, samples, heads]``, sorted by target. Most nodes of a prior are inputs,
    which attend to nothing; the targets here are then only the ``live`` queries.
    """

    SUPPORTS_FUSED_EDGE_INDEX = True
    _order: Tensor | None
    _rank: Tensor | None

    def __init__(self, wiring: Wiring, chunk_size: int | None) -> None:
        super().__init__(aggr="sum", node_dim=0)
        self.wiring, self.chunk_size = wiring, chunk_size
        sources, targets = permuted(wiring.edge_index(), wiring.sorting).numpy()
        size, self.live = wiring.size, None
        live, rows = np.unique(targets, return_inverse=True)
        if 2 * len(live) <= size[1]:
            targets, size, self.live = rows, (size[0], len(live)), torch.from_numpy(live)
        self.csr = Csr.build(sources, targets, size)
        self._order, self._rank = wiring.sorting or (None, None)
        self._targets = targets.tolist()
        edges = torch.stack([self.csr.sources, self.csr.targets])
        self._sorted_edges = EdgeIndex(edges, sparse_size=size, sort_order="col")

    def sort_slots(self, values: Tensor) -> Tensor:
        return take(values, 0, self._order)

    def unsort_slots(self, values: Tensor) -> Tensor:
        return take(values, 0, self._rank)

    def weigh(self, query: Tensor, key: Tensor, padded: OptTensor, factor: OptTensor) -> Tensor:
        """The softmax of the scores. ``padded`` is ``[keys, samples]``; ``factor`` is per edge."""
        csr, fused = self._csr_on(query.device), self.fuses(query, key)
        if fused:
            scores = edge_dots(query, key, csr)
        else:
            pieces = [
                self._run(pair_dots, query, key, csr.targets[chunk], csr.sources[chunk])
                for chunk in self._chunks()
            ]
            scores = torch.cat(pieces)
        if padded is not None:
            deleted = padded.to(scores.device).index_select(0, csr.sources)
            scores = scores.masked_fill(deleted.unsqueeze(-1), -torch.inf)
        if fused and factor is None:
            return edge_softmax(scores, csr)
        return segment_softmax(scores, csr, factor)

    def mix(self, value: Tensor, alpha: Tensor) -> Tensor:
        """Each target's weighted sum of values."""
        is_stock = not has_own_steps(self)
        if is_stock and self.fuses(value, alpha):
            return self.message_and_aggregate(self._sorted_edges, value, alpha)
        if not is_stock and self.fuse and has_own_fused_step(self) and not has_own_messages(self):
            # propagate_type: (value: Tensor, alpha: Tensor, offsets: OptTensor)
            return self.propagate(self._sorted_edges, value=value, alpha=alpha, offsets=None)
        csr, chunks = self._csr_on(value.device), list(self._chunks())
        edges = torch.stack([csr.sources, csr.targets])
        if not is_stock:  # The user's code gets all messages at once, in slot order.
            edges, alpha = self.unsort_slots(edges.T).T, self.unsort_slots(alpha)
            return self._send(edges, value, alpha, None, csr.size[1])
        if len(chunks) == 1:
            return self._send(edges, value, alpha, csr.ptr, csr.size[1])
        pieces, rows = [], []
        for chunk, weights in zip(chunks, alpha.split(chunks[0].stop), strict=True):
            first, end = self._targets[chunk.start], self._targets[chunk.stop - 1] + 1
            offsets = csr.ptr[first : end + 1].clamp(chunk.start, chunk.stop) - chunk.start
            local = torch.stack([csr.sources[chunk], csr.targets[chunk] - first])
            pieces.append(self._run(self._send, local, value, weights, offsets, end - first))
            rows.append(torch.arange(first, end, device=value.device))
        return segment_sum(torch.cat(pieces), torch.cat(rows), None, csr.size[1])

    def mix_at(self, value: Tensor, alpha: Tensor, places: Tensor, count: int) -> Tensor:
        """As `mix`, with one message per edge of a caller's graph, where PyG's hooks expect it.

        ``places`` ``[slots, samples]`` holds positions among ``count`` edges, or -1 to follow them.
        """
        csr, samples = self._csr_on(value.device), value.shape[1]
        places, absent = places.flatten(), places.flatten() < 0
        places = torch.where(absent, count - 1 + absent.cumsum(0), places)
        count, rows = count + int(absent.sum()), csr.size[1] * samples
        own = torch.stack([csr.sources, csr.targets]).unsqueeze(-1) * samples
        own = (own + torch.arange(samples, device=value.device)).flatten(1)
        # Other layers' edges get weight 0 and end in a spare row.
        edges = own.new_tensor([[0], [rows]]).repeat(1, count).index_copy(1, places, own)
        alpha = alpha.new_zeros(count, alpha.shape[2]).index_copy(0, places, alpha.flatten(0, 1))
        out = self._send(edges, value.flatten(0, 1), alpha, None, rows + 1)
        return out[:rows].unflatten(0, (csr.size[1], samples))

    def message(self, value_j: Tensor, alpha: Tensor) -> Tensor:
        return value_j * alpha.unsqueeze(-1)

    def aggregate(self, inputs: Tensor, index: Tensor, offsets: OptTensor, dim_size: int) -> Tensor:
        return segment_sum(inputs, index, offsets, dim_size)

    def message_and_aggregate(self, edge_index: Tensor, value: Tensor, alpha: Tensor) -> Tensor:
        return edge_mix(alpha, value, self._csr_on(value.device))

    def _send(
        self, edges: Tensor, value: Tensor, alpha: Tensor, offsets: OptTensor, rows: int
    ) -> Tensor:
        size = value.shape[0], rows
        return self.propagate(edges, value=value, alpha=alpha, offsets=offsets, size=size)

    def fuses(self, x: Tensor, other: Tensor) -> bool:
        return self.fuse and has_attention_kernel(x, other)

    def _csr_on(self, device: torch.device) -> Csr:
        if self.csr.ptr.device == device:
            return self.csr
        return Csr(*(resident(indices, device) for indices in self.csr))

    def _chunks(self) -> Iterator[slice]:
        count = self.csr.sources.shape[0]
        step = self.chunk_size or count
        return (slice(start, min(start + step, count)) for start in range(0, count, step))

    def _run(self, step: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """A chunk is computed again in the backward pass, or all of them would be kept for it."""
        if (
            self.chunk_size is None
            or not torch.is_grad_enabled()
            or (not is_compiling() and (is_transformed() or is_forward_mode()))
        ):
            return step(*arguments)
        return checkpoint(step, *arguments, use_reentrant=False, preserve_rng_state=False)

"""Multi-head attention in which a node attends only to its parents in the prior."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch_geometric.data import Data
from torch_geometric.typing import OptTensor

from kpnn2_pyg.arguments import is_integer, optional, positive_integer, probability, require
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, brief
from kpnn2_pyg.graph import edge_weight_of, locate_edges
from kpnn2_pyg.kernels.columns import take
from kpnn2_pyg.kernels.dense import autocast_off
from kpnn2_pyg.kernels.dropout import dropout_gate
from kpnn2_pyg.kernels.resident import resident
from kpnn2_pyg.nn.attention import axes
from kpnn2_pyg.nn.attention.heads import any_parameter, project_in, project_out
from kpnn2_pyg.nn.attention.messages import AttentionMessages
from kpnn2_pyg.nn.base.guard import digest
from kpnn2_pyg.nn.base.overrides import with_stock_methods
from kpnn2_pyg.nn.base.version1 import saved_order
from kpnn2_pyg.nn.base.wired import WiredLayer
from kpnn2_pyg.nn.base.wiring import Wiring
from kpnn2_pyg.nn.base.wrapped import assign, assignable
from kpnn2_pyg.nn.rows import node_rows
from kpnn2_pyg.prior.adjacency import AdjacencySpec
from kpnn2_pyg.prior.hop import Hop
from kpnn2_pyg.prior.slots import Slots
from kpnn2_pyg.pyg_private import are_messages_hooked
from kpnn2_pyg.registry import Indices

if TYPE_CHECKING:
    import xarray as xr

# The output, the sorted weights, and the batch axes.
Attended = tuple[Tensor, Tensor, torch.Size]


@with_stock_methods
class PackedMultiheadAttention(WiredLayer, AttentionMessages):
    """``nn.MultiheadAttention`` over listed slots only. Targets are queries; sources are keys.

    Nothing is learned per edge, and signs do not apply. A query without a source returns the bias
    of ``out_proj``. Input is cast to the parameters' dtype; half precision is mixed in float32.

    Parameters
    ----------
    source_index, target_index
        The key and query token of each slot. `from_hop` and `from_adjacency` fill them in.
    query_features, key_features
        The number of query tokens, and of key and value tokens.
    embed_dim, num_heads
        The width of a token, and the number of heads that share it.
    dropout
        The probability of dropping an attention weight during training.
    bias
        Whether the four projections have biases.
    kdim, vdim
        None, or equal to ``embed_dim``.
    batch_first
        Whether tokens are ``[..., tokens, embed_dim]`` or ``[tokens, batch, embed_dim]``.
    add_self_loops
        Appends a slot ``(i, i)`` for each token that lacks one.
    identity, generator
        As for `PackedLinear`.
    chunk_size
        How many slots hold a token at one time, where the CPU kernel does not apply.

    Examples
    --------
    >>> spec = kp.parse_adjacency(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
    >>> layer = kp.PackedMultiheadAttention.from_adjacency(spec, embed_dim=8, num_heads=2)
    >>> x = torch.randn(5, 3, 8)
    >>> out, weights = layer(x, x, x, need_weights=True)
    >>> layer.label_weights(weights).source.values.tolist()
    ['a', 'b']
    """

    attention_sink: Callable[[Tensor, Indices], None] | None = None

    def __init__(
        self,
        source_index: ArrayLike,
        target_index: ArrayLike,
        query_features: int,
        key_features: int,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = True,
        add_self_loops: bool = False,
        *,
        identity: str | None = None,
        generator: torch.Generator | None = None,
        chunk_size: int | None = None,
    ) -> None:
        queries = positive_integer(query_features, "query_features")
        size = positive_integer(key_features, "key_features"), queries
        given = Wiring.of_indices(source_index, target_index, size)
        wiring = _looped(given) if require(add_self_loops, bool, "add_self_loops") else given
        chunk_size = None if chunk_size is None else positive_integer(chunk_size, "chunk_size")
        super().__init__(wiring, chunk_size)
        self.key_features, self.query_features = size
        self.nnz, self.add_self_loops = len(wiring.sources), add_self_loops
        self.embed_dim = self.kdim = self.vdim = width = positive_integer(embed_dim, "embed_dim")
        self.num_heads = positive_integer(num_heads, "num_heads")
        self.head_dim, spare = divmod(width, self.num_heads)
        if spare:
            raise Kpnn2Error(f"`embed_dim` {width} must be a multiple of `num_heads` {num_heads}.")
        for name, dim in (("kdim", kdim), ("vdim", vdim)):
            if dim is not None and not (is_integer(dim) and dim == width):
                raise Kpnn2Error(
                    f"`{name}` must be None or {width}, not {brief(dim)}. Project keys and values "
                    "to `embed_dim` first."
                )
        self.dropout = probability(dropout, "dropout")
        self.batch_first = require(batch_first, bool, "batch_first")
        self.slots = slots = given.slots
        self._set_identity(identity)
        self._key_by_wiring()
        self._edges = np.full(self.nnz, -1, dtype=np.int64)
        if slots is not None:
            self._edges[: len(slots.edges)] = slots.edges
        self._rows = None if slots is None else _token_rows(slots)
        has_bias, device = require(bias, bool, "bias"), torch.get_default_device()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(width, width, has_bias, "meta").to_empty(device=device) for _ in range(4)
        )
        self.reset_parameters(generator)

    @classmethod
    def from_hop(cls, hop: Hop, embed_dim: int, num_heads: int, **options: Any) -> Self:
        """Queries are the hop's target layer; keys and values are its source axis.

        Parameters
        ----------
        hop
            One of ``spec.hops``.
        embed_dim, num_heads
            The width of a token, and the number of heads that share it.
        **options
            The constructor's keyword arguments.

        Returns
        -------
        PackedMultiheadAttention
            A layer whose slots have names.

        Examples
        --------
        >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
        >>> kp.PackedMultiheadAttention.from_hop(spec.hops[0], 8, 2).key_features
        2
        """
        require(hop, Hop, "hop")
        if options.get("add_self_loops"):
            raise Kpnn2Error(
                "A hop's targets are not among its sources, so it cannot have self-loops. Add the "
                "queries to the result, or use from_adjacency."
            )
        sizes = hop.out_features, hop.in_features, embed_dim, num_heads
        return cls(hop.source_index, hop.target_index, *sizes, **options)

    @classmethod
    def from_adjacency(
        cls, spec: AdjacencySpec, embed_dim: int, num_heads: int, **options: Any
    ) -> Self:
        """Self-attention over a spec's whole state.

        Parameters
        ----------
        spec
            From `parse_adjacency`.
        embed_dim, num_heads
            The width of a token, and the number of heads that share it.
        **options
            The constructor's keyword arguments.

        Returns
        -------
        PackedMultiheadAttention
            A layer whose slots have names.

        Examples
        --------
        >>> spec = kp.parse_adjacency(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
        >>> kp.PackedMultiheadAttention.from_adjacency(spec, 8, 2).key_features
        3
        """
        size = require(spec, AdjacencySpec, "spec").state_dim
        sizes = size, size, embed_dim, num_heads
        return cls(spec.source_index, spec.target_index, *sizes, **options)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Draw Xavier-uniform projections with zero biases.

        Parameters
        ----------
        generator
            Draws the initial values, in place of the global generator.
        """
        optional(generator, torch.Generator, "generator")
        for projection in (self.q_proj, self.k_proj, self.v_proj, self.out_proj):
            weight = assignable(projection, "weight")
            draw = torch.empty_like(weight, device=(generator or weight).device)
            assign(projection, "weight", nn.init.xavier_uniform_(draw, generator=generator))
            if projection.bias is not None:
                assign(projection, "bias", torch.zeros_like(projection.bias))

    def slot_edges(self) -> Indices:
        return self._edges

    def label_weights(self, weights: Tensor, dims: Sequence[str] | None = None) -> "xr.DataArray":
        """Give the weights that `forward` returned the names of their edges.

        Parameters
        ----------
        weights
            One, two and three axes mean ``edge``, ``(observation, edge)`` and ``(observation, edge,
            head)``, the first two swapped unless ``batch_first``.
        dims
            A name for each axis, if they are others.

        Returns
        -------
        xarray.DataArray
            A detached copy, with ``source`` and ``target`` along ``edge``.
        """
        slots, sizes = self._named(), {"edge": self.nnz, "head": self.num_heads}
        names = axes.weight_axes(require(weights, Tensor, "weights"), dims, self.batch_first, sizes)
        return axes.name_slots(weights, names, self.wiring, slots)

    def forward(
        self,
        query: Tensor | Data,
        key: Tensor | None = None,
        value: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor | None]:
        """Attend, as ``layer(query, key, value)``, ``layer(x, edge_index)`` or ``layer(data)``.

        Parameters
        ----------
        query, key, value
            Tokens ``[..., tokens, embed_dim]``. Or a graph's node features and its ``edge_index``,
            or a ``Data`` alone.
        key_padding_mask
            ``[..., keys]``, True for each key to ignore.
        need_weights
            Also return the attention weights, one per slot.
        attn_mask, is_causal
            Refused unless None and False: the slots say who attends to whom.
        average_attn_weights
            Average those weights over the heads.

        Returns
        -------
        Tensor or tuple
            For tokens, ``(output, weights or None)``. For a graph, every node's row, paired with
            the weights only if ``need_weights``.
        """
        self.check_wiring()
        require(need_weights, bool, "need_weights")
        require(average_attn_weights, bool, "average_attn_weights")
        if attn_mask is not None or is_causal is not False:
            raise Kpnn2Error(
                "`attn_mask` and `is_causal` are not supported: the slots say who attends to whom. "
                "To ignore keys, use `key_padding_mask`."
            )
        has_edges = value is None and isinstance(key, Tensor) and not key.is_floating_point()
        if on_graph := has_edges or isinstance(query, Data):
            if key_padding_mask is not None or value is not None:
                raise Kpnn2Error("With a graph, pass no `value` and no `key_padding_mask`.")
            out, alpha, batch = self._on_graph(query, key)
        else:
            out, alpha, batch = self._on_tokens(query, key, value, key_padding_mask)
        if not need_weights:
            return out if on_graph else (out, None)
        weights = self.unsort_slots(alpha).reshape(self.nnz, *batch, self.num_heads)
        if self.batch_first:
            weights = weights.movedim(0, -2)
        return out, (weights.mean(-1) if average_attn_weights else weights).to(out.dtype)

    def _on_tokens(
        self, query: Tensor, key: OptTensor, value: OptTensor, padded: OptTensor
    ) -> Attended:
        layout = self.embed_dim, self.batch_first
        query = axes.batch_major(query, "query", self.query_features, *layout)
        key = axes.batch_major(key, "key", self.key_features, *layout)
        value = axes.batch_major(value, "value", self.key_features, *layout)
        batch = query.shape[:-2]
        if key.shape[:-2] != batch or value.shape[:-2] != batch:
            raise Kpnn2Error(
                "`query`, `key` and `value` must have the same batch axes, not "
                f"{[list(x.shape[:-2]) for x in (query, key, value)]}. Use expand to share one."
            )
        samples = math.prod(batch)
        if padded is not None:
            padded = axes.check_padding(padded, (*batch, self.key_features))
            padded = padded.reshape(samples, self.key_features).T
        q, k, v = query, key, value
        if len(batch) != 1:
            q, k, v = (x.reshape(samples, *x.shape[-2:]) for x in (q, k, v))
        out, alpha = self._attend(q, k, v, self.slot_mask(None, samples), padded, None)
        if len(batch) != 1:
            out = out.reshape(query.shape)
        return out if self.batch_first or not batch else out.transpose(0, 1), alpha, batch

    def _on_graph(self, x: Tensor | Data, edge_index: OptTensor) -> Attended:
        registry = self._named().spec.registry
        if self._rows is None:
            raise Kpnn2Error(
                "A graph has one row per node, but this prior has wide nodes. Call "
                "layer(query, key, value) with one token per unit, or parse without `widths`."
            )
        shape = axes.check_tokens(x.x if isinstance(x, Data) else x, "x", self.embed_dim).shape
        edge_weight = edge_weight_of(x, None)
        nodes, edge_index, graphs = node_rows(x, edge_index, registry)
        nodes, stacked = nodes.to(any_parameter(self).dtype), len(shape) == 3
        mask = self.slot_mask(edge_index, graphs, edge_weight)
        watched = not (stacked or is_compiling()) and are_messages_hooked(self)
        sources, targets = self._rows
        query, key = take(nodes, 1, targets), take(nodes, 1, sources)
        out, alpha = self._attend(query, key, key, mask, None, edge_index if watched else None)
        if targets is not None:
            out = nodes.index_copy(1, resident(targets, nodes.device), out)
        return out.reshape(shape), alpha, nodes.shape[:1]

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: OptTensor,
        padded: OptTensor,
        watched: OptTensor,
    ) -> tuple[Tensor, Tensor]:
        """Tokens ``[samples, tokens, embed]`` to the output tokens and the sorted weights.

        Messages follow the order of the edge_index ``watched``, if there is one.
        """
        samples = query.shape[0]
        with autocast_off(query):
            query, key, value = project_in(self, query, key, value)
            if mask is not None:
                if len(mask) not in (1, samples):
                    raise AlignmentError(
                        f"The edge mask is for {len(mask):,} samples, but the layer got "
                        f"{samples:,}. Keep one sample per graph on the batch axis."
                    )
                mask = self.sort_slots(mask.T.to(query)).unsqueeze(-1)
            alpha = self.weigh(query, key, padded, mask)
            if self.training and self.dropout:
                gate = dropout_gate(alpha, samples * self.num_heads, self.dropout)
                alpha = alpha * gate.view(alpha.shape)
            if self.attention_sink is not None:
                weights = self.unsort_slots(alpha.detach()).transpose(0, 1)
                self.attention_sink(weights, self.slot_edges())
            if watched is None:
                mixed = self.mix(value, alpha)
            else:
                mixed = self.mix_at(value, alpha, self._places(watched, samples), watched.shape[1])
            out = project_out(self, mixed)
        if self.probe is not None and self.slots is not None:
            out = self.probe(out, self.slots.target_axis)
        return out, alpha

    def _places(self, edge_index: Tensor, samples: int) -> Tensor:
        """Where ``edge_index`` has each sorted slot of each sample; -1 for added self-loops."""
        registry, edges = self._named().spec.registry, self.slot_edges()
        positions = locate_edges(edge_index, registry, samples, edges)
        if positions is None:
            positions = torch.arange(edge_index.shape[1], device=edge_index.device)
        index = torch.tensor(edges, device=edge_index.device)
        places = positions.view(samples, registry.num_edges)[:, index].masked_fill(index < 0, -1)
        return self.sort_slots(places.T)

    def _named(self) -> Slots:
        if self.slots is None:
            raise Kpnn2Error(
                "This layer was built from bare indices, so its tokens have no names. Build it "
                "with from_hop or from_adjacency."
            )
        return self.slots

    def edges_digest(self) -> str:
        return digest(self.wiring.sources, self.wiring.targets, self._sizes())

    def is_version1(self, saved: str) -> bool:
        return saved_order(saved, self.wiring, self._sizes(), self.slots, False) is not None

    def _sizes(self) -> tuple[int, ...]:
        return *self.wiring.size, self.embed_dim, self.num_heads

    def extra_repr(self) -> str:
        names = "query_features", "key_features", "embed_dim", "num_heads", "nnz", "dropout"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    __repr__ = nn.Module.__repr__


def _looped(wiring: Wiring) -> Wiring:
    keys, queries = wiring.size
    if keys != queries:
        raise Kpnn2Error(
            f"`add_self_loops` needs as many queries as keys, not {queries:,} and {keys:,}."
        )
    missing = np.setdiff1d(np.arange(keys), wiring.sources[wiring.sources == wiring.targets])
    sources, targets = (np.append(ends, missing) for ends in (wiring.sources, wiring.targets))
    return Wiring(sources, targets, wiring.size, None)


def _token_rows(slots: Slots) -> tuple[Tensor | None, ...] | None:
    """The graph's rows that are keys and that are queries (None for all), unless nodes are wide."""
    registry = slots.spec.registry
    if registry.num_units != registry.num_nodes:
        return None
    return tuple(
        None if len(axis) == registry.num_nodes else torch.from_numpy(axis.copy())
        for axis in (slots.source_axis, slots.target_axis)
    )

"""All hops of a layered prior as one module."""

import copy
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch_geometric.data import Data

from kpnn2_pyg.arguments import probability, require
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.graph import edge_weight_of
from kpnn2_pyg.kernels.activations import WITHOUT_SETTINGS, fused_form
from kpnn2_pyg.kernels.autograd import Nudge, check_operands, has_walk_kernel, run_walk
from kpnn2_pyg.kernels.cpu.norms import Normed
from kpnn2_pyg.kernels.dense import is_dense_faster, is_tiny
from kpnn2_pyg.kernels.dropout import dropout_gate
from kpnn2_pyg.kernels.permutation import Permutation, permuted, unpermuted
from kpnn2_pyg.kernels.plan import Walk
from kpnn2_pyg.kernels.resident import recent
from kpnn2_pyg.nn.activation import (
    Activation,
    activate,
    gated,
    is_unobserved,
    make_activations,
    reset_modules,
)
from kpnn2_pyg.nn.base.distributed import depending_on
from kpnn2_pyg.nn.base.guard import check_guards
from kpnn2_pyg.nn.base.named import Probe
from kpnn2_pyg.nn.linear.packed import PackedLinear
from kpnn2_pyg.nn.linear.sparse import check_input
from kpnn2_pyg.nn.returned import Origin, is_differentiated, returned
from kpnn2_pyg.nn.routing import gather
from kpnn2_pyg.nn.rows import NodeRows, input_matrix
from kpnn2_pyg.nn.selection import Selections, silence
from kpnn2_pyg.nn.stack.fusing import (
    are_hops_plain,
    dense_hop,
    joined_parameters,
    walk_order,
    whole_walk,
)
from kpnn2_pyg.nn.stack.mixing import make_mix
from kpnn2_pyg.nn.stack.norms import fused_norms, make_norms, norm_functions
from kpnn2_pyg.nn.stack.stages import Stages
from kpnn2_pyg.prior.layered import LayeredSpec
from kpnn2_pyg.pyg_private import has_edge_mask, is_hooked

# (i, the values of layers 0 to i) -> the sums of layer i + 1
NextSums = Callable[[int, dict[int, Tensor]], Tensor]
# The outputs, any activations, and where the gradient at those is taken.
Result = tuple[Tensor, Any, Origin | None]


class HopStack(nn.Module):
    """A whole layered prior: ``[..., inputs] -> [..., output units]``.

    Each hop is followed by normalisation, the activation and dropout. Outputs are read before all
    three, whatever their layer, in the order of ``spec.output_nodes``.

    Parameters
    ----------
    act
        A name such as ``"relu"``, a module (copied for each hop), a function, or None.
    channels
        ``dataset.channels``, or a count. With several, input is ``[..., inputs, channels]`` and
        each input node sends on its own weighted sum of them; see ``mix.table()``.
    dropout
        The probability of silencing a non-input unit during training.
    norm
        ``"batch"``, or a function from a layer's unit count to a module.
    constraint
        A module (copied for each hop), or a function from a `Hop` to one.
    bias, generator
        As for `PackedLinear`.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H", "b"], "target": ["H", "H", "Y", "Y"]})
    >>> stack = kp.HopStack(kp.parse_layered(edges, widths={"Y": 3}))
    >>> stack(torch.randn(8, 2), knockout=["H"]).shape
    torch.Size([8, 3])
    """

    probe: Probe | None = None

    def __init__(
        self,
        spec: LayeredSpec,
        act: Activation = "tanh",
        *,
        channels: int | Iterable[Any] = 1,
        dropout: float = 0.0,
        norm: str | Callable[[int], nn.Module] | None = None,
        bias: bool = True,
        constraint: nn.Module | Callable[[Any], nn.Module] | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.spec = require(spec, LayeredSpec, "spec")
        self.dropout = probability(dropout, "dropout")
        self.mix = make_mix(spec.registry, channels)
        self.hops = nn.ModuleList(
            PackedLinear.from_hop(
                hop, bias, constraint=_hop_constraint(constraint, hop), generator=generator
            )
            for hop in spec.hops
        )
        self.norms = None if norm is None else make_norms(norm, spec.layer_dims[1:])
        self.acts = nn.ModuleList(make_activations(act, len(spec.hops)))
        self._walk = whole_walk(spec)
        self._sorting = Permutation.of(walk_order(spec))
        self._wirings: list[Any] = [hop.wiring for hop in self.hops]
        self._dense_hop = dense_hop(self._wirings)
        self._is_tiny = all(is_tiny(wiring.size) for wiring in self._wirings)
        self._output_layers = frozenset(route.layer for route in spec.output_routes)
        self._selections = Selections(spec.registry)
        self.rows = NodeRows(spec.registry)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        for hop in self.hops.children():
            hop.reset_parameters(generator)  # type: ignore[operator]
        reset_modules(self.mix, self.acts, self.norms)

    def forward(
        self,
        x: Tensor | Data,
        edge_index: Tensor | None = None,
        edge_weight: Tensor | None = None,
        *,
        knockout: Iterable[Any] | None = None,
        return_activations: bool | Iterable[Any] = False,
    ) -> Any:
        """The outputs, or ``(outputs, activations)``.

        Parameters
        ----------
        x
            Columns in the order of ``spec.input_nodes``; see `align_inputs`. Or a ``Data`` or
            ``Batch``, or its ``x`` together with its ``edge_index``.
        edge_weight
            A factor on the message along each edge of ``edge_index``; by default the batch's own.
        knockout
            Names of nodes, inputs too, to hold at 0.
        return_activations
            Node names, or True for every node in ``spec.registry.names``. A node's activation is
            the value it sends on: one column per unit. The gradient there includes later hops.
        """
        walk = self._walk
        is_graph = edge_index is not None or isinstance(x, Data)
        if is_graph:
            edge_weight = edge_weight_of(x, edge_weight)
        mix: Any = self._modules.get("mix")
        if mix is not None:
            if is_graph:
                x, edge_index = mix.features(x, edge_index)
            x = mix(x)
        elif is_graph:
            x, edge_index = input_matrix(x, edge_index, self.spec.registry)
        check_input(x, walk.inputs, "HopStack")
        leading = x.shape[:-1]
        if len(leading) != 1:
            x = x.reshape(-1, walk.inputs)
        taps = self._selections.taps(return_activations)
        closed = self._selections.closed(knockout)
        if edge_index is not None and is_hooked(self.rows):
            every = self._selections.taps(True)
            out, values, origin = self._run(x, edge_index, edge_weight, every, closed)
            self.rows.show(values)
            activations = values.index_select(1, recent(taps, x.device))
        else:
            out, activations, origin = self._run(x, edge_index, edge_weight, taps, closed)
        if closed is not None:
            out = out.masked_fill(recent(closed[walk.inputs :][walk.emit], out.device), 0)
        if len(leading) != 1:
            out = out.view(*leading, out.shape[-1])
        if return_activations is False:
            return out
        if activations is None:
            activations = out.new_empty(*leading, 0)
        elif len(leading) != 1:
            activations = activations.view(*leading, activations.shape[-1])
        return out, returned(activations, origin, taps)

    def _run(
        self, x: Tensor, edge_index: Any, edge_weight: Any, taps: Tensor, closed: Tensor | None
    ) -> Result:
        """By the fastest way that the hops, activations and norms allow."""
        hops: Any = list(self._modules["hops"]._modules.values())  # type: ignore[union-attr]
        weight = hops[0]._parameters.get("weight")
        dtype = (hops[0].weight if weight is None else weight).dtype
        if x.dtype != dtype:
            x = x.to(dtype)
        wide = x.float() if dtype.itemsize < 4 else x
        gate, probe = self._gate(wide)
        is_direct = edge_weight is None and self._may_bypass(hops, wide)
        form = self._fused_form() if is_direct and probe is None else None
        if form is not None and self._modules.get("norms") is None:
            return self._in_one_walk(hops, form, *silence(wide, gate, closed), taps)
        x, gate = silence(x, None if gate is None else gate.to(dtype), closed)
        if is_direct and x.is_cpu and wide.dtype == dtype and not is_compiling():
            return self._in_stages(hops, form, x, gate, taps, probe)
        if edge_weight is not None:
            hops = [partial(h, edge_index=edge_index, edge_weight=edge_weight) for h in hops]
        elif edge_index is not None:
            hops = [partial(h, edge_index=edge_index) if has_edge_mask(h) else h for h in hops]
        return self._layer_by_layer(self._puller(hops), x, gate, taps, probe)

    def _gate(self, x: Tensor) -> tuple[Tensor | None, Probe | None]:
        """The factor on each row from dropout and the probe; and the probe, if it does more."""
        walk, probe, gate = self._walk, self.probe, None
        if self.training and self.dropout > 0:
            gate = dropout_gate(x, walk.rows, self.dropout)
        factor = None if probe is None else probe.gate(np.arange(walk.rows) + walk.inputs)
        if factor is None:
            return gate, probe
        factor = factor.to(x).expand(x.shape[0], -1)
        return factor if gate is None else gate * factor, None

    def _may_bypass(self, hops: Any, x: Tensor) -> bool:
        """Whether the kernels may take the hops' weights, and are faster than calling the hops."""
        if not (has_walk_kernel(x) and are_hops_plain(hops, self._wirings)):
            return False
        return not (self._dense_hop and is_dense_faster(*self._dense_hop, x))

    def _in_one_walk(
        self, hops: Any, form: Any, x: Tensor, gate: Tensor | None, taps: Tensor
    ) -> Result:
        """``x`` is float32 if the weights are narrower."""
        weight, bias = joined_parameters(hops)
        walk, dtype = self._walk, weight.dtype
        if x.dtype != dtype:
            weight, bias = weight.float(), None if bias is None else bias.float()
        walk = Walk(walk.table, walk.emit, taps, *walk[3:7], *form)
        nudge, operands = None, (x, weight, bias, gate)
        if (
            taps.numel()
            and is_differentiated(x)
            and (weight.requires_grad or _any_trained(operands))
        ):
            nudge = Nudge(x, walk.inputs + walk.rows)
        out, values = run_walk(
            walk, *operands, partial(self._definition, taps), self._sorting, nudge
        )
        if x.dtype != dtype:
            out, values = out.to(dtype), None if values is None else values.to(dtype)
        return out, values, nudge

    def _in_stages(
        self, hops: Any, form: Any, x: Tensor, gate: Tensor | None, taps: Tensor, probe: Any
    ) -> Result:
        """On CPU, with norms or activations that the whole walk lacks."""
        norms: Any = self.norms
        is_simple = form and not taps.numel() and (gate is None or not gate.requires_grad)
        fused = fused_norms(norms, self.spec.layer_dims[1:], x) if is_simple else None
        if self._is_tiny and not fused:
            maps = [_bound(hop, hop.effective_weight(), hop.effective_bias()) for hop in hops]
            return self._layer_by_layer(self._puller(maps), x, gate, taps, probe)
        walk, stages, (weight, bias) = self._walk, self._stages, joined_parameters(hops)
        weight = permuted(weight, self._sorting)
        check_operands(walk, x, weight, bias, gate)
        if not fused:
            return self._layer_by_layer(stages.start(hops, weight, bias), x, gate, taps, probe)
        normed = Normed(Walk(*walk[:7], *form), stages.stages, fused[0], self._normed)
        return depending_on(normed.run(x, weight, bias, gate, fused[1]), norms), None, None

    @cached_property
    def _stages(self) -> Stages:
        return Stages(self.spec, self._walk)

    def _fused_form(self) -> tuple[int, float] | None:
        """The activation for one fused call, or None if some module has to be called itself."""
        acts: Any = list(self._modules["acts"]._modules.values())  # type: ignore[union-attr]
        form, kind = fused_form(acts[0]), type(acts[0])
        has_settings = kind not in WITHOUT_SETTINGS
        for act in acts if form else ():
            if (
                type(act) is not kind
                or is_hooked(act)
                or (has_settings and fused_form(act) != form)
            ):
                return None
        return form

    def _puller(self, hops: list[Any]) -> NextSums:
        return lambda i, values: hops[i](gather(values, self.spec.hops[i].routes))

    def _layer_by_layer(
        self,
        next_sums: NextSums,
        x: Tensor,
        gate: Tensor | None,
        taps: Tensor,
        probe: Probe | None,
        norms: Any = None,
        nudge: Tensor | None = None,
    ) -> Result:
        spec, acts, own_norms = self.spec, self.acts, self.norms
        nudges = None if nudge is None else nudge.split(list(spec.layer_dims), dim=1)
        is_linked = bool(taps.shape[0] and nudge is None and is_differentiated(x))
        is_linked = is_linked and _any_trained([x, gate, *self.parameters()])

        def sent(value: Tensor, layer: int) -> Tensor:
            """A tensor that only later hops and the returned activations read."""
            if nudges is not None:
                return value + nudges[layer]
            if not is_linked or not (layer or int(taps.min()) < x.shape[1]):
                return value
            return (value if value.requires_grad else value.detach().requires_grad_()).view_as(
                value
            )

        gates = None if gate is None else gate.split(list(spec.layer_dims[1:]), dim=1)
        sums, values = {}, {0: sent(x, 0)}
        if norms is None and own_norms is not None:
            norms = list(own_norms)
        unread = len(acts) - 1 if probe is None and taps.shape[0] == 0 else None
        for i, act in enumerate(acts):
            value = sums[i + 1] = next_sums(i, values)
            is_output = i + 1 in self._output_layers
            if norms is not None:
                value = norms[i](value.clone() if is_output else value)
            is_bare = is_unobserved(act)
            if is_bare and i == unread and not act._buffers:
                break
            may_overwrite = is_bare and norms is None and not is_output
            value = act(value) if may_overwrite else activate(act, value)
            if value.dtype != x.dtype:
                value = value.to(x.dtype)
            if probe is not None:
                value = probe(value, spec.hops[i].slots.target_axis)
            values[i + 1] = sent(value if gates is None else gated(value, gates[i]), i + 1)
        out = depending_on(gather(sums, spec.output_routes), own_norms, acts)
        if taps.shape[0] == 0:
            return out, None, None
        layers = list(values.values())
        activations = torch.cat(layers, dim=1).index_select(1, recent(taps, x.device))
        return out, activations, layers if is_linked else None

    def _definition(
        self,
        taps: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Any,
        gate: Any,
        nudge: Any = None,
        norms: Any = None,
    ) -> tuple[Tensor, Any]:
        """What the kernels compute from these operands, hop by hop."""
        layers: Any = self.hops
        weights = weight.split([layer.nnz for layer in layers])
        sizes = list(self.spec.layer_dims[1:])
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        hops = list(map(_bound, layers, weights, biases))
        return self._layer_by_layer(self._puller(hops), x, gate, taps, None, norms, nudge)[:2]

    def _normed(
        self, norms: Any, x: Tensor, weight: Tensor, bias: Any, gate: Any, *affine: Any
    ) -> Tensor:
        taps, weight = self._selections.taps(False), unpermuted(weight, self._sorting)
        return self._definition(taps, x, weight, bias, gate, None, norm_functions(norms, affine))[0]

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        check_guards(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return f"{self.spec}, dropout={self.dropout}"


def _any_trained(tensors: Iterable[Tensor | None]) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _bound(hop: PackedLinear, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    return partial(hop.linear, weight=weight, bias=bias)


def _hop_constraint(constraint: Any, hop: Any) -> Any:
    if isinstance(constraint, type):
        raise Kpnn2Error(f"`constraint` is a class; pass {constraint.__name__}() instead.")
    if isinstance(constraint, nn.Module) or not callable(constraint):
        return copy.deepcopy(constraint)
    return constraint(hop)

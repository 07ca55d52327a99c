"""All hops of a layered prior as one module."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.typing import OptTensor

from kpnn2_pyg.arguments import probability, require
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.graph import edge_weight_of
from kpnn2_pyg.kernels.activations import Formula
from kpnn2_pyg.kernels.autograd import Nudge, check_operands, run_plan
from kpnn2_pyg.kernels.columns import permuted, unpermuted
from kpnn2_pyg.kernels.cpu.norms import Norm, Normed
from kpnn2_pyg.kernels.dropout import dropout_gate
from kpnn2_pyg.kernels.plan import Plan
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
from kpnn2_pyg.nn.stack.fusing import JoinedHops, joined_parameters
from kpnn2_pyg.nn.stack.mixing import make_mix
from kpnn2_pyg.nn.stack.norms import make_norms, norm_functions
from kpnn2_pyg.nn.stack.paths import Call, Path, choose_path
from kpnn2_pyg.nn.stack.stages import Stages
from kpnn2_pyg.prior.hop import Hop
from kpnn2_pyg.prior.layered import LayeredSpec
from kpnn2_pyg.pyg_private import children, has_edge_mask, is_hooked

# (i, the values of layers 0 to i) -> the sums of layer i + 1
NextSums = Callable[[int, dict[int, Tensor]], Tensor]
# The outputs, any activations, and where the gradient at those is taken.
Result = tuple[Tensor, Tensor | None, Origin | None]


class HopStack(nn.Module):
    """A whole layered prior: ``[..., inputs] -> [..., output units]``.

    Each hop is followed by normalisation, the activation and dropout. Outputs are read before all
    three, whatever their layer, in the order of ``spec.output_nodes``.

    Parameters
    ----------
    spec
        From `parse_layered`.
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
        channels: int | Iterable[object] = 1,
        dropout: float = 0.0,
        norm: str | Callable[[int], nn.Module] | None = None,
        bias: bool = True,
        constraint: nn.Module | Callable[[Hop], nn.Module] | None = None,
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
        self._joined = JoinedHops(spec, children(self, "hops"))
        self._output_layers = frozenset(route.layer for route in spec.output_routes)
        self._selections = Selections(spec.registry)
        self.rows = NodeRows(spec.registry)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Start every hop, norm and activation anew.

        Parameters
        ----------
        generator
            Draws the initial values, in place of the global generator.
        """
        for hop in self.hops.children():
            hop.reset_parameters(generator)  # type: ignore[operator]
        reset_modules(self.mix, self.acts, self.norms)

    def forward(
        self,
        x: Tensor | Data,
        edge_index: Tensor | None = None,
        edge_weight: Tensor | None = None,
        *,
        knockout: Iterable[object] | None = None,
        return_activations: bool | Iterable[object] = False,
    ) -> Any:
        """Run the network on some samples.

        Parameters
        ----------
        x
            Columns in the order of ``spec.input_nodes``; see `align_inputs`. Or a ``Data`` or
            ``Batch``, or its ``x`` together with its ``edge_index``.
        edge_index
            The edges of the batch, if ``x`` holds its node features.
        edge_weight
            A factor on the message along each edge of ``edge_index``; by default the batch's own.
        knockout
            Names of nodes, inputs too, to hold at 0.
        return_activations
            Node names, or True for every node in ``spec.registry.names``. A node's activation is
            the value it sends on: one column per unit. The gradient there includes later hops.

        Returns
        -------
        Tensor or tuple of Tensor
            The outputs ``[..., output units]``; with ``return_activations``, also the activations
            ``[..., units]``.
        """
        plan = self._joined.plan
        x, edge_index, edge_weight = self._inputs(x, edge_index, edge_weight)
        leading = x.shape[:-1]
        if len(leading) != 1:
            x = x.reshape(-1, plan.inputs)
        reported = self._selections.reported_units(return_activations)
        closed = self._selections.closed(knockout)
        if edge_index is not None and is_hooked(self.rows):
            every = self._selections.reported_units(True)
            out, values, origin = self._run(x, edge_index, edge_weight, every, closed)
            assert values is not None
            self.rows.show(values)
            activations: OptTensor = values.index_select(1, recent(reported, x.device))
        else:
            out, activations, origin = self._run(x, edge_index, edge_weight, reported, closed)
        if closed is not None:
            out = out.masked_fill(recent(closed[plan.inputs :][plan.output_rows], out.device), 0)
        if len(leading) != 1:
            out = out.view(*leading, out.shape[-1])
        if return_activations is False:
            return out
        if activations is None:
            activations = out.new_empty(*leading, 0)
        elif len(leading) != 1:
            activations = activations.view(*leading, activations.shape[-1])
        return out, returned(activations, origin, reported)

    def path(
        self,
        x: Tensor | Data,
        edge_index: Tensor | None = None,
        edge_weight: Tensor | None = None,
        *,
        return_activations: bool | Iterable[object] = False,
    ) -> Path:
        """Which way a call with these arguments would take, and why. All give the same results.

        Parameters
        ----------
        x, edge_index, edge_weight, return_activations
            As for `forward`.

        Returns
        -------
        Path
            Its ``name`` is ``"fused"``, ``"staged"`` or ``"modules"``, from fastest to slowest.
            Its ``reason`` is a sentence that says what rules out a faster one.

        Examples
        --------
        >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
        >>> kp.HopStack(spec, act="softsign").path(torch.ones(8, 2)).name
        'staged'
        """
        x, _, edge_weight = self._inputs(x, edge_index, edge_weight)
        x, dtype = self._cast(x.reshape(-1, x.shape[-1]), children(self, "hops")[0])
        needs_values = self._selections.reported_units(return_activations).numel() > 0
        call = Call(x, x.dtype != dtype, edge_weight is not None, False, needs_values)
        return choose_path(self, self._joined, call)[0]

    def _inputs(
        self, x: Tensor | Data, edge_index: OptTensor, edge_weight: OptTensor
    ) -> tuple[Tensor, OptTensor, OptTensor]:
        """``[..., inputs]`` and the graph's edges and their weights, however they were passed."""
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
        check_input(x, self._joined.plan.inputs, "HopStack")
        return x, edge_index, edge_weight

    def _cast(self, x: Tensor, first: PackedLinear) -> tuple[Tensor, torch.dtype]:
        """``x`` as the kernels take it, with half precision widened, and the weights' dtype."""
        weight = first._parameters.get("weight")
        dtype = (first.weight if weight is None else weight).dtype
        if x.dtype != dtype:
            x = x.to(dtype)
        return x.float() if dtype.itemsize < 4 else x, dtype

    def _run(
        self,
        x: Tensor,
        edge_index: OptTensor,
        edge_weight: OptTensor,
        reported: Tensor,
        closed: OptTensor,
    ) -> Result:
        hops = children(self, "hops")
        x, dtype = self._cast(x, hops[0])
        gate, probe = self._gate(x)
        x, gate = silence(x, gate, closed)
        needs_values = reported.numel() > 0 or (gate is not None and gate.requires_grad)
        call = Call(x, x.dtype != dtype, edge_weight is not None, probe is not None, needs_values)
        path, formula, norms = choose_path(self, self._joined, call)
        if formula is not None and norms is None:
            return self._fused(hops, formula, x, gate, reported)
        if path.name == "modules":
            if edge_weight is not None:
                hops = [partial(h, edge_index=edge_index, edge_weight=edge_weight) for h in hops]
            elif edge_index is not None:
                hops = [partial(h, edge_index=edge_index) if has_edge_mask(h) else h for h in hops]
            x, gate = x.to(dtype), None if gate is None else gate.to(dtype)
            return self._layer_by_layer(self._calling(hops), x, gate, reported, probe)
        weight, bias = joined_parameters(hops)
        plan, weight = self._joined.plan, permuted(weight, self._joined.sorting)
        check_operands(plan, x, weight, bias, gate)
        if formula is None or norms is None:
            return self._layer_by_layer(
                self._stages.start(hops, weight, bias), x, gate, reported, probe
            )
        normed = Normed(Plan(*plan[:7], *formula), self._stages.stages, norms[0], self._normed)
        return depending_on(normed.run(x, weight, bias, gate, norms[1]), self.norms), None, None

    def _gate(self, x: Tensor) -> tuple[Tensor | None, Probe | None]:
        """The factor on each row from dropout and the probe; and the probe, if it does more."""
        plan, probe, gate = self._joined.plan, self.probe, None
        if self.training and self.dropout > 0:
            gate = dropout_gate(x, plan.rows, self.dropout)
        factor = None if probe is None else probe.gate(np.arange(plan.rows) + plan.inputs)
        if factor is None:
            return gate, probe
        factor = factor.to(x).expand(x.shape[0], -1)
        return factor if gate is None else gate * factor, None

    def _fused(
        self,
        hops: Sequence[PackedLinear],
        formula: Formula,
        x: Tensor,
        gate: Tensor | None,
        reported: Tensor,
    ) -> Result:
        """``x`` is float32 if the weights are narrower."""
        weight, bias = joined_parameters(hops)
        plan, dtype = self._joined.plan, weight.dtype
        if x.dtype != dtype:
            weight, bias = weight.float(), None if bias is None else bias.float()
        plan = Plan(plan.table, plan.output_rows, reported, *plan[3:7], *formula)
        nudge, operands = None, (x, weight, bias, gate)
        if (
            reported.numel()
            and is_differentiated(x)
            and (weight.requires_grad or _any_trained(operands))
        ):
            nudge = Nudge(x, plan.inputs + plan.rows)
        out, values = run_plan(
            plan, *operands, partial(self._definition, reported), self._joined.sorting, nudge
        )
        if x.dtype != dtype:
            out, values = out.to(dtype), None if values is None else values.to(dtype)
        return out, values, nudge

    @cached_property
    def _stages(self) -> Stages:
        return Stages(self.spec, self._joined.plan)

    def _calling(self, hops: Sequence[Callable[[Tensor], Tensor]]) -> NextSums:
        return lambda i, values: hops[i](gather(values, self.spec.hops[i].routes))

    def _layer_by_layer(
        self,
        next_sums: NextSums,
        x: Tensor,
        gate: Tensor | None,
        reported: Tensor,
        probe: Probe | None,
        norms: Sequence[Callable[[Tensor], Tensor]] | None = None,
        nudge: Tensor | None = None,
    ) -> Result:
        spec, acts, own_norms = self.spec, self.acts, self.norms
        nudges = None if nudge is None else nudge.split(list(spec.layer_dims), dim=1)
        is_linked = bool(reported.shape[0] and nudge is None and is_differentiated(x))
        is_linked = is_linked and _any_trained([x, gate, *self.parameters()])

        def sent(value: Tensor, layer: int) -> Tensor:
            """A tensor that only later hops and the returned activations read."""
            if nudges is not None:
                return value + nudges[layer]
            if not is_linked or not (layer or int(reported.min()) < x.shape[1]):
                return value
            leaf = value if value.requires_grad else value.detach().requires_grad_()
            return leaf.view_as(value)

        gates = None if gate is None else gate.split(list(spec.layer_dims[1:]), dim=1)
        sums, values = {}, {0: sent(x, 0)}
        if norms is None and own_norms is not None:
            norms = list(own_norms)
        unread = len(acts) - 1 if probe is None and reported.shape[0] == 0 else None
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
        if reported.shape[0] == 0:
            return out, None, None
        layers = list(values.values())
        activations = torch.cat(layers, dim=1).index_select(1, recent(reported, x.device))
        return out, activations, layers if is_linked else None

    def _definition(
        self,
        reported: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: OptTensor,
        gate: OptTensor,
        nudge: OptTensor = None,
        norms: Sequence[Callable[[Tensor], Tensor]] | None = None,
    ) -> tuple[Tensor, OptTensor]:
        """What the kernels compute from these operands, hop by hop."""
        layers = children(self, "hops")
        weights = weight.split([layer.nnz for layer in layers])
        sizes = list(self.spec.layer_dims[1:])
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        hops = list(map(_bound, layers, weights, biases))
        return self._layer_by_layer(self._calling(hops), x, gate, reported, None, norms, nudge)[:2]

    def _normed(
        self,
        norms: Sequence[Norm],
        x: Tensor,
        weight: Tensor,
        bias: OptTensor,
        gate: OptTensor,
        *affine: OptTensor,
    ) -> Tensor:
        reported, weight = (
            self._selections.reported_units(False),
            unpermuted(weight, self._joined.sorting),
        )
        return self._definition(
            reported, x, weight, bias, gate, None, norm_functions(norms, affine)
        )[0]

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        check_guards(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return f"{self.spec}, dropout={self.dropout}"


def _any_trained(tensors: Iterable[Tensor | None]) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _bound(hop: PackedLinear, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    return partial(hop.linear, weight=weight, bias=bias)


def _hop_constraint(constraint: Any, hop: Hop) -> nn.Module | None:
    if isinstance(constraint, type):
        raise Kpnn2Error(f"`constraint` is a class; pass {constraint.__name__}() instead.")
    if isinstance(constraint, nn.Module) or not callable(constraint):
        return copy.deepcopy(constraint)
    return constraint(hop)

"""All hops of a layered prior as one module."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch_geometric.nn.resolver import activation_resolver

from kpnn2_pyg.arguments import name_collection, name_list, probability, require
from kpnn2_pyg.errors import Kpnn2Error, brief
from kpnn2_pyg.kernels.activations import fused_form
from kpnn2_pyg.kernels.autograd import has_kernel, run_walk
from kpnn2_pyg.kernels.dropout import dropout_gate
from kpnn2_pyg.kernels.walk import Walk, index_tensor
from kpnn2_pyg.nn.guard import check_guards
from kpnn2_pyg.nn.linear import check_input
from kpnn2_pyg.nn.packed import PackedLinear
from kpnn2_pyg.pyg_private import is_every_module_hooked, is_hooked, is_hop_hooked
from kpnn2_pyg.nn.routing import gather
from kpnn2_pyg.prior.layered import LayeredSpec

Activation = str | Callable[[Tensor], Tensor] | None

_AS_MODULES: dict[Any, type[nn.Module]] = {
    None: nn.Identity,
    torch.tanh: nn.Tanh,
    torch.relu: nn.ReLU,
    torch.sigmoid: nn.Sigmoid,
    nn.functional.relu: nn.ReLU,
}
_REMEMBERED_SELECTIONS = 16


class HopStack(nn.Module):
    """A whole layered prior: ``[..., inputs] -> [..., output units]``.

    Each hop is followed by normalisation, the activation and dropout. Outputs are read before all
    three, whatever their layer, in the order of ``spec.output_nodes``.

    Parameters
    ----------
    act
        A name such as ``"relu"``, a module (copied for each hop), a function, or None.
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

    def __init__(
        self,
        spec: LayeredSpec,
        act: Activation = "tanh",
        *,
        dropout: float = 0.0,
        norm: str | Callable[[int], nn.Module] | None = None,
        bias: bool = True,
        constraint: nn.Module | Callable[[Any], nn.Module] | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.spec = require(spec, LayeredSpec, "spec")
        self.dropout = probability(dropout, "dropout")
        self.hops = nn.ModuleList(
            PackedLinear.from_hop(
                hop, bias, constraint=_hop_constraint(constraint, hop), generator=generator
            )
            for hop in spec.hops
        )
        self.norms = None if norm is None else _norms(norm, spec.layer_dims[1:])
        activation = _activation(act)
        self.acts = nn.ModuleList(copy.deepcopy(activation) for _ in spec.hops)
        self._walk = _whole_walk(spec)
        self._wirings = [hop.wiring for hop in self.hops]
        self._selections: dict[tuple[str, ...], Tensor] = {}

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        for hop in self.hops.children():
            hop.reset_parameters(generator)  # type: ignore[operator]
        for module in [*self.acts.modules(), *(self.norms.modules() if self.norms else ())]:
            getattr(module, "reset_parameters", lambda: None)()

    def forward(
        self,
        x: Tensor,
        *,
        knockout: Iterable[Any] | None = None,
        return_activations: bool | Iterable[Any] = False,
    ) -> Any:
        """The outputs, or ``(outputs, activations)``.

        Parameters
        ----------
        x
            Columns in the order of ``spec.input_nodes``; see `align_inputs`.
        knockout
            Names of nodes, inputs too, to hold at 0.
        return_activations
            Node names, or True for every node in ``spec.registry.names``. A node's activation is
            the value it sends on: one column per unit, differentiable.
        """
        walk = self._walk
        check_input(x, walk.inputs, "HopStack")
        leading = x.shape[:-1]
        if len(leading) != 1:
            x = x.reshape(-1, walk.inputs)
        taps = walk.taps
        if return_activations is True:
            taps = torch.arange(walk.inputs + walk.rows, dtype=torch.int32, device="cpu")
        elif return_activations is not False:
            taps = self._units(return_activations, name_list, "return_activations")
        silenced = None if knockout is None else self._units(knockout, name_collection, "knockout")
        closed = None
        if silenced is not None:
            closed = torch.zeros(walk.inputs + walk.rows, dtype=torch.bool, device="cpu")
            closed[silenced.long()] = True
        out, activations = self._run(x, taps, closed)
        if closed is not None:
            out = out.masked_fill(closed[walk.inputs :][walk.emit].to(out.device), 0)
        if len(leading) != 1:
            out, activations = (t.view(*leading, t.shape[-1]) for t in (out, activations))
        return out if return_activations is False else (out, activations)

    def _units(self, names: Any, read: Callable[[Any, str], list[str]], argument: str) -> Tensor:
        if type(names) not in (list, tuple):
            names = read(names, argument)
        if is_compiling():
            return torch.tensor(_constant_units(self, *names), dtype=torch.int32, device="cpu")
        key = tuple(map(str, names))
        units = self._selections.get(key)
        if units is None:
            if len(self._selections) >= _REMEMBERED_SELECTIONS:
                self._selections = {}
            with torch.inference_mode(False):
                units = self._selections[key] = index_tensor(_constant_units(self, *key))
        return units

    def _run(self, x: Tensor, taps: Tensor, closed: Tensor | None) -> tuple[Tensor, Tensor]:
        hops: Any = list(self.hops)
        walk, dtype = self._walk, hops[0].weight.dtype
        if x.dtype != dtype:
            x = x.to(dtype)
        wide = x.float() if dtype.itemsize < 4 else x
        gate = None
        if self.training and self.dropout > 0:
            gate = dropout_gate(wide, walk.rows, self.dropout)
        form = self._fused_form(hops) if has_kernel(wide) else None
        if form is not None:
            x = wide
        if closed is not None:
            x, gate = _silence(x, gate, closed)
        if form is None:
            return self._hop_by_hop(hops, x, None if gate is None else gate.to(dtype), taps)

        weight, bias = _joined_parameters(hops)
        if wide.dtype != dtype:
            weight, bias = weight.float(), None if bias is None else bias.float()
        walk = Walk(walk.table, walk.emit, taps, *walk[3:7], *form)
        out, values = run_walk(walk, x, weight, bias, gate, partial(self._definition, taps))
        if values is None:
            values = x.new_empty(x.shape[0], 0)
        return (out, values) if wide.dtype == dtype else (out.to(dtype), values.to(dtype))

    def _fused_form(self, hops: list[Any]) -> tuple[int, float] | None:
        """The activation for one fused call, or None if some module has to be called itself."""
        if self.norms is not None or is_every_module_hooked():
            return None
        acts = list(self.acts)
        form = fused_form(acts[0])
        unbiased = hops[0]._parameters.get("bias") is None
        for hop, act, wiring in zip(hops, acts, self._wirings, strict=True):
            if (
                type(hop) is not PackedLinear
                or hop.wiring is not wiring
                or not ("weight" in hop._parameters and "bias" in hop._parameters)
                or not hop.fuse
                or (hop._parameters["bias"] is None) != unbiased
                or is_hop_hooked(hop)
                or is_hooked(act)
                or fused_form(act) != form
            ):
                return None
        return form

    def _hop_by_hop(
        self, hops: list[Any], x: Tensor, gate: Tensor | None, taps: Tensor
    ) -> tuple[Tensor, Tensor]:
        spec = self.spec
        gates = None if gate is None else gate.split(list(spec.layer_dims[1:]), dim=1)
        sums, values = {}, {0: x}
        for i, (hop, act) in enumerate(zip(hops, self.acts, strict=True)):
            value = sums[i + 1] = hop(gather(values, spec.hops[i].routes))
            if self.norms is not None:
                value = self.norms[i](value)
            value = act(value.clone() if getattr(act, "inplace", False) else value).to(x.dtype)
            values[i + 1] = value if gates is None else _gated(value, gates[i])
        out = gather(sums, spec.output_routes)
        if len(taps) == 0:
            return out, x[:, :0]
        return out, torch.cat(list(values.values()), dim=1).index_select(1, taps.to(x.device))

    def _definition(
        self, taps: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        layers: Any = self.hops
        weights = weight.split([layer.nnz for layer in layers])
        sizes = list(self.spec.layer_dims[1:])
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        hops = [
            partial(layer.linear, weight=w, bias=b)
            for layer, w, b in zip(layers, weights, biases, strict=True)
        ]
        return self._hop_by_hop(hops, x, gate, taps)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        check_guards(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return f"{self.spec}, dropout={self.dropout}"


@torch.compiler.assume_constant_result
def _constant_units(stack: HopStack, *names: Any) -> list[int]:
    registry = stack.spec.registry
    return registry.units(registry.positions(names)).tolist()


def _joined_parameters(hops: list[Any]) -> tuple[Tensor, Tensor | None]:
    """All effective weights and all biases, without the modules' slow attribute lookup."""
    weights = [
        hop._parameters["weight"] if hop.is_unconstrained() else hop.effective_weight()
        for hop in hops
    ]
    biases = [hop._parameters["bias"] for hop in hops]
    return torch.cat(weights), None if biases[0] is None else torch.cat(biases)


def _whole_walk(spec: LayeredSpec) -> Walk:
    registry, inputs = spec.registry, spec.layer_dims[0]
    slots = [hop.slots for hop in spec.hops]
    return Walk.build(
        np.concatenate([s.source_axis[s.sources] for s in slots]),
        np.concatenate([s.target_axis[s.targets] for s in slots]) - inputs,
        inputs,
        registry.num_units - inputs,
        emit=registry.units(registry.outputs) - inputs,
    )


def _silence(x: Tensor, gate: Tensor | None, closed: Tensor) -> tuple[Tensor, Tensor]:
    inputs = x.shape[1]
    if is_compiling() or closed[:inputs].any():
        x = x.masked_fill(closed[:inputs].to(x.device), 0)
    open_rows = (~closed[inputs:]).to(x)
    return x, open_rows.expand(x.shape[0], -1) if gate is None else gate * open_rows


def _gated(value: Tensor, gate: Tensor) -> Tensor:
    return value.masked_fill(gate == 0, 0) * gate


class _Function(nn.Module):
    """A plain function as a module, so that hooks can reach it."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        # The sums are also read out, and a function may work in place.
        return self.function(x.clone())


def _activation(act: Any) -> nn.Module:
    if isinstance(act, str):
        try:
            act = None if act.lower() in ("identity", "linear") else activation_resolver(act)
        except (ValueError, TypeError):
            act = act.lower()
    if isinstance(act, type):
        act = act()
    if isinstance(act, nn.Module):
        return act
    if act is not None and not callable(act):
        raise Kpnn2Error(
            f"`act` is {brief(act)}. Give the name of a torch.nn activation such as 'tanh' or "
            "'leaky_relu', a module, a function, or None."
        )
    return _AS_MODULES[act]() if act in _AS_MODULES else _Function(act)


def _norms(norm: Any, sizes: Iterable[int]) -> nn.ModuleList:
    make = nn.BatchNorm1d if norm == "batch" else norm
    if isinstance(make, nn.Module) or not callable(make):
        raise Kpnn2Error(
            f"`norm` is {brief(norm)}. Give 'batch', or a function from a unit count to a module. "
            "Normalising across a layer, as nn.LayerNorm does, mixes nodes that share no edge."
        )
    return nn.ModuleList(make(size) for size in sizes)


def _hop_constraint(constraint: Any, hop: Any) -> Any:
    if isinstance(constraint, type):
        raise Kpnn2Error(f"`constraint` is a class; pass {constraint.__name__}() instead.")
    if isinstance(constraint, nn.Module) or not callable(constraint):
        return copy.deepcopy(constraint)
    return constraint(hop)

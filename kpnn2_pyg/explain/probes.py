"""Reaching each node's value where the model computes it, so that every later use is covered."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.explain.model_call import ModelCall, assigned, modules_of
from kpnn2_pyg.explain.naming import final_nodes
from kpnn2_pyg.explain.trial import (
    Edge,
    TensorUse,
    TensorWatcher,
    TrialCall,
    edges_behind,
    may_go_on_unseen,
)
from kpnn2_pyg.nn.activation import gated
from kpnn2_pyg.nn.base.named import NamedLayer, Probe
from kpnn2_pyg.nn.linear.conv import HopConv
from kpnn2_pyg.nn.linear.sparse import SparseLinear
from kpnn2_pyg.nn.stack.model import HopStack
from kpnn2_pyg.nn.steady.model import SteadyState
from kpnn2_pyg.registry import Indices, NameRegistry

Plan = dict[TensorUse, Indices]
Step = Callable[[Tensor, Indices], Tensor]

_UNREACHABLE = (
    "The model's node values cannot be reached, as they are inside a scripted function or an "
    "autograd.Function, or are read there unseen. Apply the activation in a step of its own, and "
    "pass on a clone of its result."
)
_UNSTEADY = "The model's node values cannot be reached, as it takes other steps in each call."


class NodeGates:
    """Multiplies each hidden node by its entry in ``factors`` ``[samples or 1, nodes]``.

    With ``repeats``, each row serves that many consecutive samples.
    """

    def __init__(self, factors: Tensor, registry: NameRegistry, repeats: int = 1) -> None:
        self.registry, self.repeats = registry, repeats
        self.factors = factors.clone()
        self.factors[:, torch.tensor(registry.inputs)] = 1
        self.factors[:, torch.tensor(final_nodes(registry))] = 1

    def gate(self, units: Indices) -> Tensor:
        nodes = torch.from_numpy(self.registry.owners(units)[0])
        gate = self.factors.index_select(1, nodes.to(self.factors.device))
        return gate if self.repeats == 1 else gate.repeat_interleave(self.repeats, dim=0)

    def __call__(self, values: Tensor, units: Indices) -> Tensor:
        gate = self.gate(units).to(values)
        return gated(values, gate if values.dim() == 2 else gate.unsqueeze(2))


class NodeRecorder:
    """Keeps every computed value, as a tensor that gradients can be taken for."""

    def __init__(self) -> None:
        self.values: list[Tensor] = []
        self.units: list[Indices] = []

    def gate(self, units: Indices) -> None:
        return None

    def __call__(self, values: Tensor, units: Indices) -> Tensor:
        kept = values.view_as(values) if values.requires_grad else values.detach().requires_grad_()
        self.values.append(kept)
        self.units.append(units)
        return kept.clone()


class NodeLocator:
    """Finds where a model computes its nodes, and puts a probe there.

    `HopStack` and the like say so themselves. After a bare linear layer the activation is the
    user's own code, so one trial call finds the tensor that is passed on to the next hop or, if
    none is, to a head.
    """

    def __init__(self, model: nn.Module, call: ModelCall) -> None:
        whole = [m for m in model.modules() if isinstance(m, HopStack | SteadyState)]
        inside = {part for module in whole for part in module.modules()}
        named = [(m, m.slots) for m in modules_of(model, NamedLayer) if m not in inside]
        layers = [m for m, slots in named if slots is not None and not slots.transposed]
        linear = [layer for layer in layers if isinstance(layer, SparseLinear)]
        self.bare = [layer for layer in linear if not isinstance(layer, HopConv)]
        self.own = whole + [layer for layer in layers if layer not in self.bare]
        self.model = model
        self.plan = self._try(call) if self.bare else {}

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _try(self, call: ModelCall) -> Plan:
        """Where each tensor of node values is first seen, and its units."""
        features = call.features[:2] if call.resizable else call.features
        features = features.clone().requires_grad_()
        with (trial := TrialCall(self.model, self.bare)).watching():
            out = call.run(self.model, features)
        final = call.registry.units(final_nodes(call.registry))
        plan, scored = {}, set()
        for value, units in zip(trial.node_values(out), trial.units, strict=True):
            plan[value.first_seen] = units
            if not np.isin(units, final).all():
                scored.add(value.first_seen)
                if may_go_on_unseen(value, out):
                    raise Kpnn2Error(_UNREACHABLE)

        # Each use that can be seen now reads a copy, so any other reader is out of sight.
        with (check := _Replay(self.model, self.bare, plan, lambda t, _: t.clone())).watching():
            out = call.run(self.model, features)
        readers = Counter(edges_behind([(out.grad_fn, out.output_nr)]))
        for use in scored:
            edge, copy = check.edges[use]
            if edge[0] is not None and readers[edge] > (readers[copy] > 0):
                raise Kpnn2Error(_UNREACHABLE)
        return plan

    @contextmanager
    def probed(self, probe: Probe) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.own:
                stack.enter_context(assigned(module, "probe", probe))
            if self.bare:
                stack.enter_context(_Replay(self.model, self.bare, self.plan, probe).watching())
            yield


class _Replay(TensorWatcher):
    """Puts each planned tensor through the probe, for that use and all later ones."""

    def __init__(
        self, model: nn.Module, layers: list[SparseLinear], plan: Plan, probe: Step
    ) -> None:
        super().__init__(model, layers)
        self.plan, self.probe = plan, probe
        self.replaced: dict[int, tuple[Tensor, Tensor]] = {}
        # Per use: where autograd has the tensor, and its replacement.
        self.edges: dict[TensorUse, tuple[Edge, Edge]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with super().watching():
            yield
        if self.edges.keys() != self.plan.keys():
            raise Kpnn2Error(_UNSTEADY)

    def made(self, result: Any, use: TensorUse) -> Any:
        return self.used(result, use) if use in self.plan else result

    def used(self, tensor: Tensor, use: TensorUse) -> Tensor:
        given = tensor
        if (known := self.replaced.get(id(tensor))) is not None:
            tensor = known[1]
        if (units := self.plan.get(use)) is None:
            return tensor
        if tensor.dim() < 2 or tensor.shape[-1] != len(units):
            raise Kpnn2Error(_UNSTEADY)
        # The probe wants units on axis 1; any axes between are channels.
        flat = tensor.reshape(len(tensor), -1, tensor.shape[-1]).transpose(1, 2)
        probed = self.probe(flat, units).transpose(1, 2).reshape(tensor.shape)
        self.edges[use] = (tensor.grad_fn, tensor.output_nr), (flat.grad_fn, flat.output_nr)
        for key, (original, replacement) in list(self.replaced.items()):
            if replacement is tensor:
                self.replaced[key] = original, probed
        self.replaced[id(given)] = given, probed
        return probed

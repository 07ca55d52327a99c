"""Reaching each node's value where the model computes it, so that every later use is covered."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.explain.feed import Feed, assigned
from kpnn2_pyg.kernels.columns import join_columns
from kpnn2_pyg.nn.activation import gated
from kpnn2_pyg.nn.conv import HopConv
from kpnn2_pyg.nn.linear import SparseLinear
from kpnn2_pyg.nn.named import NamedLayer, Probe
from kpnn2_pyg.nn.stack import HopStack
from kpnn2_pyg.nn.steady import SteadyState
from kpnn2_pyg.registry import Indices, NameRegistry

# Operations after which a column is no longer the same node, even if the shape is.
_MIXING = re.compile(
    "linear|matmul|mm$|einsum|tensordot|conv|softmax|cumsum|^cat|sort|flip|roll|select|gather|getitem"
    "|permute|transpose|^t$|__get__"
)


class Gates:
    """Multiplies each hidden node by its entry in ``factors`` ``[samples or 1, nodes]``.

    With ``repeats``, each row serves that many consecutive samples.
    """

    def __init__(self, factors: Tensor, registry: NameRegistry, repeats: int = 1) -> None:
        self.registry, self.repeats = registry, repeats
        self.factors = factors.clone()
        self.factors[:, torch.tensor(registry.inputs)] = 1
        self.factors[:, torch.tensor(registry.outputs)] = 1

    def gate(self, units: Indices) -> Tensor:
        nodes = torch.from_numpy(self.registry.owners(units)[0])
        gate = self.factors.index_select(1, nodes.to(self.factors.device))
        return gate if self.repeats == 1 else gate.repeat_interleave(self.repeats, dim=0)

    def __call__(self, values: Tensor, units: Indices) -> Tensor:
        gate = self.gate(units).to(values)
        return gated(values, gate if values.dim() == 2 else gate.unsqueeze(2))


class Recorder:
    """Keeps every computed value, as a tensor that gradients can be taken for."""

    def __init__(self) -> None:
        self.values: list[Tensor] = []
        self.units: list[Indices] = []

    def gate(self, units: Indices) -> None:
        return None

    def __call__(self, values: Tensor, units: Indices) -> Tensor:
        values = (
            values.view_as(values) if values.requires_grad else values.detach().requires_grad_()
        )
        self.values.append(values)
        self.units.append(units)
        return values.clone()


class Sites:
    """Where a model computes its nodes.

    `HopStack` and the like say so themselves. After a bare linear layer the activation is the
    user's own code, so one trial call finds the tensor that is passed on to the next hop or, if
    none is, to a head.
    """

    def __init__(self, model: nn.Module, feed: Feed) -> None:
        whole = [m for m in model.modules() if isinstance(m, HopStack | SteadyState)]
        inside = {part for module in whole for part in module.modules()}
        layers = [
            module
            for module in model.modules()
            if isinstance(module, NamedLayer)
            and module not in inside
            and module.slots is not None
            and not module.slots.transposed
        ]
        self.bare = [
            m for m in layers if isinstance(m, SparseLinear) and not isinstance(m, HopConv)
        ]
        self.own = whole + [layer for layer in layers if layer not in self.bare]
        self.steps = self._try(model, feed) if self.bare else {}

    def _try(self, model: nn.Module, feed: Feed) -> dict[int, int]:
        with torch.inference_mode(False), torch.enable_grad():
            features = feed.features[:2] if feed.resizable else feed.features
            with _Follower(self.bare, {}, None).following() as trial:
                out = feed.call(model, features.clone().requires_grad_())
            return {
                call: trial.passed_on[call] if call in trial.passed_on else _bottleneck(chain, out)
                for call, chain in trial.chains.items()
            }

    @contextmanager
    def probed(self, probe: Probe) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.own:
                stack.enter_context(assigned(module, "probe", probe))
            if self.bare:
                stack.enter_context(_Follower(self.bare, self.steps, probe).following())
            yield


def _bottleneck(chain: list[Tensor], out: Tensor) -> int:
    """The last tensor of a chain through which all of the first one's effect on ``out`` passes."""
    if not (out.requires_grad and chain[0].requires_grad):
        return 0
    gradient = partial(torch.autograd.grad, retain_graph=True, allow_unused=True)
    direction = torch.linspace(1, 2, out.numel()).view(out.shape).to(out)
    (total,) = gradient(out, chain[0], direction)
    for step in range(len(chain) - 1, 0, -1):
        if total is not None and chain[step].requires_grad:
            (there,) = gradient(out, chain[step], direction)
            (through,) = (None,) if there is None else gradient(chain[step], chain[0], there)
            if through is not None and torch.allclose(through, total, 1e-4, 0, equal_nan=True):
                return step
    return 0


class _Follower(TorchFunctionMode):
    """Numbers the tensors of equal shape that follow from each call of a bare layer.

    The ``steps[call]``-th of them goes through the probe.
    """

    def __init__(self, layers: list[Any], steps: dict[int, int], probe: Probe | None) -> None:
        super().__init__()
        self.layers, self.steps, self.probe = layers, steps, probe
        self.units: list[Indices] = []
        self.places = WeakTensorKeyDictionary()
        self.chains: dict[int, list[Tensor]] = defaultdict(list)
        self.passed_on: dict[int, int] = {}
        self.paused = False

    @contextmanager
    def following(self) -> Iterator["_Follower"]:
        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(layer.register_forward_pre_hook(self._enter))
                stack.enter_context(layer.register_forward_hook(self._leave))
            with self:
                yield self
        if any(self.steps.get(call, step) != step for call, step in self.passed_on.items()):
            raise Kpnn2Error(
                "The model's node values cannot be reached. Assign each activation's result, as "
                "in `h = h.relu()`, and take the same steps in every call."
            )

    def _enter(self, layer: Any, inputs: tuple[Any, ...]) -> None:
        self.paused = True
        self._note_use(inputs)

    def _leave(self, layer: Any, inputs: Any, out: Tensor) -> Tensor:
        self.units.append(layer.slots.target_axis)
        out = self._number(out, len(self.units) - 1)
        self.paused = False
        return out

    def _note_use(self, tensors: Any) -> None:
        for call, step, _ in self._known(tensors):
            self.passed_on.setdefault(call, step)

    def _known(self, values: Any) -> list[Any]:
        tensors = (value for value in values if isinstance(value, Tensor))
        return [self.places[tensor] for tensor in tensors if tensor in self.places]

    def _number(self, tensor: Tensor, call: int) -> Tensor:
        step = len(self.chains[call])
        self.chains[call].append(tensor)
        if self.probe is not None and self.steps.get(call) == step:
            # The probe wants units on axis 1; any axes between are channels.
            flat = tensor.reshape(len(tensor), -1, tensor.shape[-1]).transpose(1, 2)
            tensor = self.probe(flat, self.units[call]).transpose(1, 2).reshape(tensor.shape)
        self.places[tensor] = call, step, tensor.shape
        return tensor

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if self.paused or not isinstance(result, Tensor):
            return result
        if function is join_columns:
            self._note_use(args[0])
            return result
        if _MIXING.search(getattr(function, "__name__", "")):
            return result
        sources = self._known([*args, *(kwargs or {}).values()])
        calls = [call for call, _, shape in sources if shape == result.shape]
        if not calls or max(calls) in self.passed_on:
            return result
        return self._number(result, max(calls))

"""What relies on private parts of PyG and PyTorch. ``tests/test_pyg_private.py`` pins it.

Apart from this, layers read their own ``_parameters`` and ``_modules``, which is quicker, and
``explain/quick_masks.py`` overrides a private method.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch_geometric.data import Batch
from torch_geometric.nn import MessagePassing

# Other names and not wrappers, since every call of a kernel asks.
is_transformed = torch._C._are_functorch_transforms_active
is_tracing = torch._C._is_tracing
has_storage = torch._C._has_storage

_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_initial_states: dict[tuple[type, str], dict[str, Any]] = {}
_HOOK_TABLES = [
    f"_{step}_{when}_hooks"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for when in ("forward_pre", "forward")
]
_CONTAINERS = frozenset([dict, OrderedDict, set])


def _own_containers(state: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes, with its tables of hooks and parameters copied."""
    return {name: v.copy() if type(v) in _CONTAINERS else v for name, v in state.items()}


def stateless_copy(module: Any) -> Any:
    """A quick ``deepcopy``, for a module without parameters, buffers or children."""
    other = object.__new__(type(module))
    vars(other).update(_own_containers(vars(module)))
    return other


def cast_copy(module: Any, dtype: torch.dtype) -> Any:
    """``module``, or a stand-in with its hooks whose parameters are cast differentiably."""
    if all(parameter.dtype == dtype for parameter in module.parameters()):
        return module
    other = stateless_copy(module)
    other._parameters = {k: p if p is None else p.to(dtype) for k, p in module._parameters.items()}
    other._modules = {
        k: m if m is None else cast_copy(m, dtype) for k, m in module._modules.items()
    }
    return other


class Explainable(MessagePassing):
    """A ``MessagePassing`` module that applies an explainer's edge mask itself.

    PyG would turn the fused path off, assume that the layer owns every edge, and leave the mask
    behind as a parameter.
    """

    propagate: Callable[..., Tensor]
    _edge_mask: Tensor | None
    _explain: bool | None
    has_had_hooks = False  # on a step of message passing

    def __init__(self, **options: Any) -> None:
        # PyG inspects a class's methods anew for each instance, which takes most of a millisecond.
        key = type(self), repr(options)
        if key not in _initial_states:
            super().__init__(**options)
            self.inspector.inspect_signature(self.explain_message, exclude=[0])
            for table in _HOOK_TABLES:
                del self.__dict__[table]
            _initial_states[key] = dict(vars(self))
        self.__dict__.update(_own_containers(_initial_states[key]))
        for name, module in self._modules.items():
            self._modules[name] = stateless_copy(module)

    @property
    def explain(self) -> bool | None:
        return self._explain

    @explain.setter
    def explain(self, explain: bool | None) -> None:
        self._explain = explain

    def explain_message(self, inputs: Tensor) -> Tensor:
        return inputs

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_edge_mask":
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)


class _NoHooks(dict[int, Any]):
    """The table of every layer that has none of its own, so nothing may enter it."""

    def __setitem__(self, key: int, hook: Any) -> None:
        raise TypeError("Register the hook with the layer's own register_*_hook method.")


def _make_table_on_use(table: str) -> None:
    """Ten empty tables per hop would make a deep model slow for the garbage collector."""
    register = getattr(MessagePassing, f"register{table[:-1]}")

    @wraps(register)
    def register_in_own_table(self: Any, hook: Callable[..., Any]) -> Any:
        self.has_had_hooks = True
        vars(self).setdefault(table, OrderedDict())
        return register(self, hook)

    setattr(Explainable, register.__name__, register_in_own_table)
    setattr(Explainable, table, _NoHooks())


for _table in _HOOK_TABLES:
    _make_table_on_use(_table)


def has_edge_mask(layer: Any) -> bool:
    return layer.__dict__.get("_edge_mask") is not None


def edge_mask(layer: Any) -> Tensor | None:
    """The factor for each edge of the explained graph, if an explainer has set one."""
    mask = layer._edge_mask
    return mask.sigmoid() if mask is not None and layer._apply_sigmoid else mask


def stored_attention(layer: Any) -> Tensor | None:
    """The coefficients that layers such as ``TransformerConv`` keep during ``message``."""
    return getattr(layer, "_alpha", None)


def set_model_arguments(explanation: Any, names: list[str]) -> None:
    """Name the attributes that PyG's metrics pass back to the model."""
    explanation._model_args = names


def assemble_batch(
    attributes: dict[str, Any], slices: dict[str, Tensor], increments: dict[str, Any], size: int
) -> Batch:
    """A ``Batch`` of joined attributes that can be taken apart like one from ``from_data_list``."""
    batch = Batch(**attributes)
    batch._num_graphs, batch._slice_dict, batch._inc_dict = size, slices, increments
    return batch


def is_hooked(module: Any) -> bool:
    """Whether someone watches this module's calls, or has replaced its ``forward``."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_hop_hooked(hop: Any) -> bool:
    """As `is_hooked`, for an `Explainable` module and all of its steps."""
    return is_hooked(hop) or (hop.has_had_hooks and _are_steps_hooked(hop))


def _are_steps_hooked(hop: Any) -> bool:
    return bool(
        are_messages_hooked(hop)
        or hop._propagate_forward_pre_hooks
        or hop._propagate_forward_hooks
        or hop._message_and_aggregate_forward_pre_hooks
        or hop._message_and_aggregate_forward_hooks
    )


def are_messages_hooked(hop: Any) -> bool:
    return hop.has_had_hooks and bool(
        hop._message_forward_pre_hooks
        or hop._message_forward_hooks
        or hop._aggregate_forward_pre_hooks
        or hop._aggregate_forward_hooks
    )


def is_every_module_hooked() -> bool:
    return bool(torch_module._has_any_global_hook())


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_faking() -> bool:
    """Whether new tensors have a shape but no values."""
    return torch._C._get_dispatch_mode(_FAKE_MODE) is not None


def unsaved_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers that its ``state_dict`` leaves out."""
    unsaved = module._non_persistent_buffers_set
    return {name: buffer for name, buffer in module._buffers.items() if name in unsaved}


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside ``torch.compile`` or ``DistributedDataParallel``."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)

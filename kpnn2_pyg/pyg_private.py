"""What relies on private parts of PyG and PyTorch. ``tests/test_pyg_private.py`` pins it.

Apart from this, layers read their own ``_parameters`` and ``_modules``, which is quicker, and
``explain/quick_masks.py`` overrides a private method.
"""

import sys
import typing
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle
from torch_geometric import inspector
from torch_geometric.data import Batch
from torch_geometric.explain.algorithm.utils import set_masks
from torch_geometric.nn import MessagePassing

# Other names and not wrappers, since every call of a kernel asks.
is_transformed = torch._C._are_functorch_transforms_active
is_tracing = torch._C._is_tracing
has_storage = torch._C._has_storage
without_subclasses = torch._C.DisableTorchFunctionSubclass
map_tensors = tree_map_only

_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_inspectors: dict[type, inspector.Inspector] = {}
_CONTAINERS = frozenset([dict, OrderedDict, set])
# The hooks that `recomputed` can stand in for.
RECOMPUTING = BasePruningMethod, WeightNorm, SpectralNorm


def _eval_type(value: Any, scope: dict[str, Any]) -> Any:
    """PyG's own leaves out the last argument, which Python 3.13 asks for and 3.15 requires."""
    value = typing.ForwardRef(value) if isinstance(value, str) else value
    return typing._eval_type(value, scope, None, ())  # type: ignore[attr-defined]


if sys.version_info >= (3, 13):
    inspector.eval_type = _eval_type


def stateless_copy(module: Any) -> Any:
    """A quick ``deepcopy``, for a module without parameters, buffers or children."""
    other = object.__new__(type(module))
    vars(other).update(
        {k: v.copy() if type(v) in _CONTAINERS else v for k, v in vars(module).items()}
    )
    return other


@contextmanager
def in_precision(module: Any, dtype: torch.dtype) -> Iterator[Any]:
    """``module``, or a stand-in with its hooks whose state is cast differentiably.

    What the stand-in writes to its buffers, such as running statistics, reaches the module.
    """
    tensors = *module.parameters(), *module.buffers()
    if all(t.dtype == dtype or not t.is_floating_point() for t in tensors):
        yield module
        return
    yield (other := _cast_copy(module, dtype))
    with torch.no_grad():
        for own, part in zip(module.modules(), other.modules(), strict=False):
            for name, buffer in part._buffers.items():
                before = own._buffers.get(name)
                if before is not None and buffer is not before:
                    before.copy_(buffer)


def _cast_copy(module: Any, dtype: torch.dtype, copies: dict[Any, Any] | None = None) -> Any:
    copies = {} if copies is None else copies
    if module is None or module in copies:
        return copies.get(module)
    other = copies[module] = stateless_copy(module)
    for table in (other._parameters, other._buffers):
        table.update(
            {k: t.to(dtype) for k, t in table.items() if t is not None and t.is_floating_point()}
        )
    other._modules = {k: _cast_copy(m, dtype, copies) for k, m in module._modules.items()}
    return other


class Explainable(MessagePassing):
    """A ``MessagePassing`` module that applies an explainer's edge mask itself.

    PyG would turn the fused path off, assume that the layer owns every edge, and leave the mask
    behind as a parameter.
    """

    propagate: Callable[..., Tensor]
    _edge_mask: Tensor | None
    _explain: bool | None
    # Whether a step was ever hooked, or a method set on the instance. Most never are.
    may_be_changed = False
    has_own_propagate = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.inspector.inspect_signature(self.explain_message, exclude=[0])
        # PyG compiles its own into a module of this name.
        home = type(self).propagate.__module__
        if home != MessagePassing.__module__ and not home.endswith("_propagate"):
            self.has_own_propagate = True

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Once per class, since PyG searches the file system before it sees that they are set."""
        if "_orig_propagate" not in vars(type(self)):
            super()._set_jittable_templates(raise_on_error)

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
            _spare_other_graphs(self, sys._getframe(1))
        elif name == "inspector":
            # It caches a class's signatures, which take most of a millisecond to read anew.
            self.__dict__[name] = _inspectors.setdefault(type(self), value)
        elif type(value) is OrderedDict and name.endswith("_hooks"):
            self.__dict__[name] = value
        else:
            if callable(value) and callable(getattr(type(self), name, None)):
                object.__setattr__(self, "may_be_changed", True)
            super().__setattr__(name, value)


def _noting_change(register: Callable[..., RemovableHandle]) -> Callable[..., RemovableHandle]:
    @wraps(register)
    def note_and_register(self: Explainable, hook: Callable[..., object]) -> RemovableHandle:
        self.may_be_changed = True
        return register(self, hook)

    return note_and_register


for _name, _method in vars(MessagePassing).items():
    if _name.startswith("register_"):
        setattr(Explainable, _name, _noting_change(_method))


def _spare_other_graphs(layer: MessagePassing, caller: FrameType) -> None:
    """While PyG's own explainer has a mask on ``layer``, keep it off the model's other graphs.

    ``set_masks`` gives the mask to every layer, whichever graph that reads, and tells none of
    them about the model or the explained edges. Those are known only in its frame.
    """
    for handle in vars(layer).pop("_sparing", ()):
        handle.remove()
    if caller.f_code is not set_masks.__code__:
        return
    modules, explained = caller.f_locals["model"].modules(), caller.f_locals["edge_index"]
    masked = [m for m in modules if isinstance(m, MessagePassing) and m.explain is not False]
    if next(m for m in masked if isinstance(m, Explainable)) is layer:
        handles: list[RemovableHandle] = []
        object.__setattr__(layer, "_sparing", handles)
        for other in masked:
            if not isinstance(other, Explainable):
                handles += [
                    other.register_propagate_forward_pre_hook(partial(_pause_mask, explained)),
                    other.register_propagate_forward_hook(_resume_mask),
                ]


def _pause_mask(explained: Tensor, layer: MessagePassing, inputs: Any) -> None:
    def links(edges: Tensor) -> Tensor:
        """Whatever their direction, and without the self-loops that a layer may add."""
        ends = torch.stack([edges[0], edges[1]]).as_subclass(Tensor).long()
        return ends[:, ends[0] != ends[1]].sort(dim=0).values

    edges = inputs[0]
    is_listed = isinstance(edges, Tensor) and edges.layout == torch.strided
    if layer._explain and is_listed and not torch.equal(links(edges), links(explained)):
        layer._explain = None


def _resume_mask(layer: MessagePassing, *_: Any) -> None:
    if layer._explain is None and layer._edge_mask is not None:
        layer._explain = True


def has_edge_mask(layer: MessagePassing) -> bool:
    return layer.__dict__.get("_edge_mask") is not None


def edge_mask(layer: MessagePassing) -> Tensor | None:
    """The factor for each edge of the explained graph, if an explainer has set one."""
    mask = layer._edge_mask
    return mask.sigmoid() if mask is not None and layer._apply_sigmoid else mask


def stored_attention(layer: MessagePassing) -> Tensor | None:
    """The coefficients that layers such as ``TransformerConv`` keep during ``message``."""
    return getattr(layer, "_alpha", None)


def set_model_arguments(explanation: Any, names: list[str]) -> None:
    """Name the attributes that PyG's metrics pass back to the model."""
    explanation._model_args = names


def draw_bars(scores: Tensor, labels: list[str], path: str | None, top_k: int | None) -> None:
    """The picture of ``Explanation.visualize_feature_importance``, for any scores."""
    from torch_geometric.explain.explanation import _visualize_score

    _visualize_score(scores, labels, path, top_k)


def assemble_batch(
    attributes: dict[str, Any], slices: dict[str, Tensor], increments: dict[str, Any], size: int
) -> Batch:
    """A ``Batch`` of joined attributes that can be taken apart like one from ``from_data_list``."""
    batch = Batch(**attributes)
    batch._num_graphs, batch._slice_dict, batch._inc_dict = size, slices, increments
    return batch


def children(module: nn.Module, name: str) -> list[Any]:
    """The members of a ``ModuleList`` attribute, if any, without the slow attribute lookups."""
    listed = module._modules.get(name)
    return [] if listed is None else list(listed._modules.values())


def is_hooked(module: nn.Module, ignored: tuple[type, ...] = ()) -> bool:
    """Whether someone watches this module's calls, or has replaced its ``forward``."""
    before = module._forward_pre_hooks
    return bool(
        module._forward_hooks
        or (before and not all(isinstance(hook, ignored) for hook in before.values()))
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def recomputing_hook(module: nn.Module, name: str) -> Any:
    """The hook of torch's prune, or its older weight or spectral norm, that sets an attribute."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, RECOMPUTING):
            own = hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name
            if own == name:
                return hook
    return None


def recomputed(module: nn.Module, hook: Any) -> Tensor:
    """The value that a `recomputing_hook` would set."""
    if isinstance(hook, BasePruningMethod):
        return hook.apply_mask(module)
    if isinstance(hook, SpectralNorm):
        return hook.compute_weight(module, do_power_iteration=False)
    return hook.compute_weight(module)


def is_hop_untouched(hop: Explainable) -> bool:
    """Whether it fuses, and is neither `is_hooked` nor masked. A stack asks each hop."""
    state = hop.__dict__
    return state["fuse"] and not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or state["_edge_mask"] is not None
    )


def is_propagate_changed(hop: Explainable) -> bool:
    """Whether ``propagate`` itself is hooked or replaced."""
    is_replaced = hop.has_own_propagate or "propagate" in hop.__dict__
    return bool(is_replaced or hop._propagate_forward_pre_hooks or hop._propagate_forward_hooks)


def is_fused_step_hooked(hop: Explainable) -> bool:
    return bool(
        hop._message_and_aggregate_forward_pre_hooks or hop._message_and_aggregate_forward_hooks
    )


def propagate_fused(
    hop: Explainable, edge_index: Tensor, size: tuple[int, int], **given: Tensor | None
) -> Tensor:
    """The fused branch of ``propagate``, which PyG takes only for edges sorted by target."""
    for hook in hop._propagate_forward_pre_hooks.values():
        edge_index, size, given = hook(hop, (edge_index, size, given)) or (edge_index, size, given)
    edges, arguments = edge_index, hop.inspector.collect_param_data("message_and_aggregate", given)
    for hook in hop._message_and_aggregate_forward_pre_hooks.values():
        edges, arguments = hook(hop, (edges, arguments)) or (edges, arguments)
    out = hop.message_and_aggregate(edges, **arguments)
    for hook in hop._message_and_aggregate_forward_hooks.values():
        out = out if (changed := hook(hop, (edges, arguments), out)) is None else changed
    out = hop.update(out, **hop.inspector.collect_param_data("update", given))
    for hook in hop._propagate_forward_hooks.values():
        out = out if (changed := hook(hop, (edge_index, size, given), out)) is None else changed
    return out


def are_messages_hooked(hop: Explainable) -> bool:
    return bool(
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


def admit_to_compiled_code(kind: type) -> None:
    """A compiled function's first call checks its operators, and fails on unlisted subclasses."""
    # Only once the compiler is imported, as PyG has seen to; before, the import is circular.
    from torch._functorch._aot_autograd import runtime_wrappers

    if hasattr(runtime_wrappers, "HANDLED_TYPES"):
        vars(runtime_wrappers)["HANDLED_TYPES"] += (kind,)


def all_values(tensor: Tensor) -> list[Any] | None:
    """A tensor's values, for every sample of a ``vmap``; None if it has only a shape."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    if type(tensor) is not Tensor or tensor.is_meta or is_faking():
        return None
    with torch._C._DisableFuncTorch():
        return tensor.flatten().tolist()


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

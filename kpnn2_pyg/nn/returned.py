"""Returned activations, at which autograd gives the whole gradient.

They are a copy of values that later hops have already read, so autograd itself would see only what
the caller does with the copy. A request for their gradient is answered at the values instead.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import register_multi_grad_hook
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle

from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.kernels.autograd import Nudge
from kpnn2_pyg.kernels.resident import recent
from kpnn2_pyg.kernels.support import is_ordinary
from kpnn2_pyg.pyg_private import admit_to_compiled_code, map_tensors, without_subclasses

# The values of all units, layer by layer, or the nudge that stands for them in a kernel.
Origin = Sequence[Tensor] | Nudge


def is_differentiated(x: Tensor) -> bool:
    """Whether ordinary autograd records what is done with ``x``, if that requires gradients."""
    return torch.is_grad_enabled() and not is_compiling() and is_ordinary(x)


def returned(activations: Tensor, origin: Origin | None, reported_units: Tensor) -> Tensor:
    """``activations``, which are the ``reported_units`` of ``origin``."""
    if is_compiling():
        return activations.as_subclass(Activations) if activations.requires_grad else activations
    if origin is not None and activations.requires_grad:
        link = _Link(origin, reported_units, activations)
        activations.__class__ = Activations
        vars(activations)["link"] = link
    return activations


class _Link:
    """Where to take the gradient of some activations."""

    def __init__(self, origin: Origin, reported_units: Tensor, activations: Tensor) -> None:
        self.origin, self.reported_units, self.version = (
            origin,
            reported_units,
            activations._version,
        )
        self.shape, self.dtype = activations.shape, activations.dtype
        self.is_retained = self.has_gradient = False

    def anchors(self) -> tuple[list[Tensor], Callable[..., Tensor | None]]:
        """Tensors, and a function from their gradients to ours. The function holds no graph."""
        origin = self.origin
        if isinstance(origin, Nudge):
            origin.is_wanted, origin = True, [origin.zeros]
        layout = [(values.shape[1], values.requires_grad) for values in origin]
        join = partial(_joined, layout, self.reported_units, self.shape, self.dtype)
        return [values for values in origin if values.requires_grad], join

    def observe(self, observer: Callable[[Tensor], None]) -> RemovableHandle:
        """Have every backward pass give its gradient to ``observer``."""
        anchors, join = self.anchors()
        hooks: OrderedDict[int, Any] = OrderedDict()
        handle = RemovableHandle(hooks)
        hooks[handle.id] = observer

        def tell(*found: Tensor | None) -> None:
            if hooks and (gradient := join(found)) is not None:
                observer(gradient)

        if isinstance(self.origin, Nudge):
            self.origin.observers.append(tell)
        else:
            register_multi_grad_hook(anchors, lambda found: tell(*found))
        return handle


def _joined(
    layout: list[tuple[int, bool]],
    reported_units: Tensor,
    shape: torch.Size,
    dtype: torch.dtype,
    found: Sequence[Any],
) -> Any:
    """``layout`` has each layer's width, and whether ``found`` has an entry for it."""
    if (like := next((part for part in found if part is not None), None)) is None:
        return None
    rest, parts = iter(found), []
    for width, is_listed in layout:
        part = next(rest) if is_listed else None
        parts.append(like.new_zeros(*like.shape[:-1], width) if part is None else part)
    chosen = torch.cat(parts, dim=-1).index_select(-1, recent(reported_units, like.device))
    return chosen.reshape(*like.shape[:-2], *shape).to(dtype)


class Activations(Tensor):
    """A tensor like any other, but for requests for its gradient. Results are plain tensors."""

    link: _Link

    @classmethod
    def __torch_function__(
        cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if len(kinds) > 1 and function not in _REQUESTS:
            args, kwargs = map_tensors(cls, _plain, (args, kwargs))
            return function(*args, **(kwargs or {}))
        with without_subclasses():
            return _REQUESTS.get(function, function)(*args, **(kwargs or {}))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(_plain(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)


admit_to_compiled_code(Activations)


def _plain(activations: Tensor) -> Tensor:
    with without_subclasses():
        return activations.as_subclass(Tensor)


def _link_of(tensor: Tensor) -> _Link | None:
    """None for any other tensor, and once the activations were changed in place."""
    if not isinstance(tensor, Activations):
        return None
    if (link := vars(tensor).get("link")) is None:
        raise Kpnn2Error(
            "A compiled model keeps no link from later hops to the activations that it returns. "
            "Take the gradient at them from the uncompiled model."
        )
    return link if tensor._version == link.version else None


def _grad(outputs: Any, inputs: Any, *args: Any, **options: Any) -> tuple[Any, ...]:
    links = [_link_of(tensor) for tensor in inputs]
    if not any(links):
        return torch.autograd.grad(outputs, inputs, *args, **options)
    plans = [
        link.anchors() if link else ([t], itemgetter(0))
        for t, link in zip(inputs, links, strict=True)
    ]
    wanted = [anchor for anchors, _ in plans for anchor in anchors]
    lenient: Any = {**options, "allow_unused": True, "materialize_grads": False}
    found, results = iter(torch.autograd.grad(outputs, wanted, *args, **lenient)), []
    for tensor, (anchors, join) in zip(inputs, plans, strict=True):
        gradient = join([next(found) for _ in anchors])
        if gradient is None and options.get("materialize_grads"):
            gradient = torch.zeros_like(tensor)
        if gradient is None and not options.get("allow_unused"):
            raise RuntimeError(
                "One of the differentiated tensors was not used in the graph. Set "
                "allow_unused=True if that is intended."
            )
        results.append(gradient)
    return tuple(results)


def _backward(tensors: Any, inputs: Any = None, **options: Any) -> None:
    if inputs is not None:
        wanted: list[Any] = []
        for tensor in [inputs] if isinstance(inputs, Tensor) else inputs:
            if link := _link_of(tensor):
                _retain_grad(tensor)
            wanted += link.anchors()[0] if link else [tensor]
        inputs = wanted
    torch.autograd.backward(tensors, inputs=inputs, **options)


def _retain_grad(activations: Tensor) -> None:
    if (link := _link_of(activations)) is None:
        return activations.retain_grad()
    alive = weakref.ref(activations)

    def keep(gradient: Tensor) -> None:
        tensor: Any = alive()
        if tensor is not None:
            before = tensor.grad if tensor.link.has_gradient else None
            tensor.grad = gradient if before is None else before + gradient
            tensor.link.has_gradient = True

    if not link.is_retained:
        link.is_retained = True
        link.observe(keep)


def _register_hook(activations: Tensor, hook: Callable[[Tensor], Any]) -> Any:
    if (link := _link_of(activations)) is None:
        return activations.register_hook(hook)

    def look(gradient: Tensor) -> None:
        result = hook(given := gradient.clone())
        if given._version or (result is not None and result is not given):
            raise Kpnn2Error(
                "A hook cannot change the gradient at returned activations, as part of it has "
                "passed through later hops. Hook a clone to change the part from your own use, or "
                "hook the model's `acts` to change all of it."
            )

    return link.observe(look)


_REQUESTS: dict[Any, Callable[..., Any]] = {
    torch.autograd.grad: _grad,
    torch.autograd.backward: _backward,
    Tensor.retain_grad: _retain_grad,
    Tensor.register_hook: _register_hook,
}

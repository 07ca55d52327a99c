"""Whether a user has replaced a step of a layer, so that no fast path may stand in for it."""

from typing import TypeVar

from torch import nn

from kpnn2_pyg.pyg_private import (
    Explainable,
    are_messages_hooked,
    is_fused_step_hooked,
    is_propagate_changed,
)

T = TypeVar("T", bound=type)

# The methods that some fast path skips.
SKIPPED = (
    "forward",
    "effective_weight",
    "effective_bias",
    "constrain",
    "linear",
    "message",
    "aggregate",
    "message_and_aggregate",
    "update",
)


def with_stock_methods(kind: T) -> T:
    """Note a layer's methods as they were written, for `overrides` to compare with."""
    stock = {name: getattr(kind, name) for name in SKIPPED if hasattr(kind, name)}
    kind.stock_methods = stock  # type: ignore[attr-defined]
    return kind


def overrides(layer: nn.Module, *names: str) -> bool:
    """Whether one of these methods was replaced: in a subclass, on the class or on the instance."""
    kind, own = type(layer), layer.__dict__
    stock = kind.stock_methods  # type: ignore[attr-defined]
    for name in names:  # noqa: SIM110 (every call of a layer asks, and a generator is slower)
        if name in own or getattr(kind, name) is not stock[name]:
            return True
    return False


def has_own_messages(layer: Explainable) -> bool:
    """Whether the user's code acts on single messages, which no kernel forms."""
    return overrides(layer, "message", "aggregate") or are_messages_hooked(layer)


def has_own_fused_step(layer: Explainable) -> bool:
    return overrides(layer, "message_and_aggregate") or is_fused_step_hooked(layer)


def has_own_steps(layer: Explainable) -> bool:
    """Whether the user's code takes part anywhere in ``propagate``."""
    return (
        overrides(layer, "message", "aggregate", "message_and_aggregate", "update")
        or is_propagate_changed(layer)
        or are_messages_hooked(layer)
        or is_fused_step_hooked(layer)
    )

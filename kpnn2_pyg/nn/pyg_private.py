"""Everything that relies on private attributes of PyG."""

from typing import Any

from torch.nn.modules import module as torch_module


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
    """As `is_hooked`, for a ``MessagePassing`` module and all of its steps."""
    return bool(
        is_hooked(hop)
        or are_messages_hooked(hop)
        or hop._propagate_forward_pre_hooks
        or hop._propagate_forward_hooks
        or hop._message_and_aggregate_forward_pre_hooks
        or hop._message_and_aggregate_forward_hooks
    )


def are_messages_hooked(hop: Any) -> bool:
    return bool(
        hop._message_forward_pre_hooks
        or hop._message_forward_hooks
        or hop._aggregate_forward_pre_hooks
        or hop._aggregate_forward_hooks
    )


def is_every_module_hooked() -> bool:
    return bool(torch_module._has_any_global_hook())

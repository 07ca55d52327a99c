"""Everything that relies on private attributes of PyG and of ``torch.nn.Module``."""

from operator import itemgetter

from torch import nn
from torch.nn.modules import module as torch_module

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MESSAGE_HOOKS = (
    "_message_forward_pre_hooks",
    "_message_forward_hooks",
    "_aggregate_forward_pre_hooks",
    "_aggregate_forward_hooks",
)
_PROPAGATE_HOOKS = (
    "_propagate_forward_pre_hooks",
    "_propagate_forward_hooks",
    "_message_and_aggregate_forward_pre_hooks",
    "_message_and_aggregate_forward_hooks",
)

_module_hooks = itemgetter(*_MODULE_HOOKS)
_message_hooks = itemgetter(*_MESSAGE_HOOKS)
_all_hooks = itemgetter(*_MODULE_HOOKS, *_MESSAGE_HOOKS, *_PROPAGATE_HOOKS)


def is_hooked(module: nn.Module) -> bool:
    """Whether someone watches this module's calls, or has replaced its ``forward``."""
    attributes = module.__dict__
    return any(_module_hooks(attributes)) or "forward" in attributes


def is_hop_hooked(hop: nn.Module) -> bool:
    """As `is_hooked`, for a ``MessagePassing`` module and all of its steps."""
    attributes = hop.__dict__
    return any(_all_hooks(attributes)) or "forward" in attributes


def are_messages_hooked(hop: nn.Module) -> bool:
    return any(_message_hooks(hop.__dict__))


def is_every_module_hooked() -> bool:
    return bool(torch_module._has_any_global_hook())

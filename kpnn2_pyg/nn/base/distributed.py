"""What makes ``DistributedDataParallel`` safe on priors.

It compares only the shapes of parameters, so on ranks that hold different priors it would average
the weights of unrelated edges. Importing this module makes it refuse them.
"""

import hashlib
import json
import traceback

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from kpnn2_pyg.errors import PriorError, preview
from kpnn2_pyg.nn.base.guard import Guarded


def depending_on(out: Tensor, *modules: nn.Module | None) -> Tensor:
    """``out``, which among several ranks gives the modules' unread parameters a gradient of 0.

    The wrapper waits for every gradient, but nothing reads the activation of a stack's top layer.
    """
    if not (distributed.is_available() and distributed.is_initialized()):
        return out
    flat = [p.flatten() for module in modules if module is not None for p in module.parameters()]
    return out + torch.cat(flat)[:0].sum() if flat else out


def _on_registration(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    """The wrapper adopts its model after choosing a group, and before its first exchange."""
    if isinstance(parent, DistributedDataParallel) and name == "module" and model is not None:
        layers = {name: part for name, part in model.named_modules() if isinstance(part, Guarded)}
        # The ranks are compared once, so these need no exchange in each step.
        keys = (f"{name}.wiring_key".lstrip(".") for name in layers)
        parent.parameters_to_ignore.update(keys)
        if layers and _may_communicate():
            _compare_ranks(layers, parent.process_group, next(model.parameters()).device)


def _may_communicate() -> bool:
    """Only the constructor runs on every rank, and its ``init_sync=False`` forbids exchanges."""
    constructor = DistributedDataParallel.__init__.__code__
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is constructor)
    return any(frame.f_locals["init_sync"] for frame in frames)


def _compare_ranks(
    layers: dict[str, Guarded], group: distributed.ProcessGroup, device: torch.device
) -> None:
    described = [
        (name, layer.slots and layer.slots.spec.fingerprint, layer.guards())
        for name, layer in layers.items()
    ]
    own = torch.tensor(list(hashlib.sha256(json.dumps(described).encode()).digest()), device=device)
    digests = [torch.empty_like(own) for _ in range(group.size())]
    distributed.all_gather(digests, own, group)
    if others := [rank for rank, found in enumerate(digests) if not found.equal(digests[0])]:
        raise PriorError(
            f"The model on rank {preview(others)} has another prior than on rank 0, or other "
            "layers or constraints, so one weight would serve different edges. Build the same "
            "spec on every rank: prune by the features of the whole table, not of one shard, and "
            "compare spec.fingerprint.",
            others,
        )


register_module_module_registration_hook(_on_registration)

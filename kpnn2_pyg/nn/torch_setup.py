"""Letting ``torch.load(weights_only=True)`` rebuild the package's specs and registries."""

import sys


def set_up_torch() -> None:
    """Declare them safe if PyTorch is imported. Priors do without it, so this never imports it."""
    # Another thread may be halfway through importing PyTorch.
    declare = getattr(sys.modules.get("torch.serialization"), "add_safe_globals", None)
    if declare is None:
        return
    from kpnn2_pyg.prior.pickling import restore_complex, restore_hop, restore_spec
    from kpnn2_pyg.prior.slots import _as_tuple
    from kpnn2_pyg.registry import _restore_registry

    declare([_restore_registry, _as_tuple, restore_spec, restore_hop, restore_complex])

"""Letting ``torch.load(weights_only=True)`` rebuild the package's specs and registries."""

import sys


def set_up_torch() -> None:
    """Declare them safe if PyTorch is imported. Priors do without it, so this never imports it."""
    # Another thread may be halfway through importing PyTorch.
    declare = getattr(sys.modules.get("torch.serialization"), "add_safe_globals", None)
    if declare is None:
        return
    from kpnn2_pyg.prior.pickling import restore_complex, restore_hop, restore_spec
    from kpnn2_pyg.registry import _restore_registry

    as_tuple = tuple, "kpnn2_pyg.prior.slots._as_tuple"  # By name, as that module needs pandas.
    declare([_restore_registry, as_tuple, restore_spec, restore_hop, restore_complex])

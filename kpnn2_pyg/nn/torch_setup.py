"""What importing the package arranges in PyTorch, even if PyTorch is imported later."""

import ctypes
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def set_up_torch() -> None:
    if "torch" in sys.modules:
        _set_up()
    else:
        sys.meta_path.insert(0, _AfterTorch())


def _set_up() -> None:
    import torch

    from kpnn2_pyg.prior.pickling import restore_complex, restore_hop, restore_spec
    from kpnn2_pyg.registry import _restore_registry

    # For torch.load(weights_only=True), which may come before any other use of the package.
    as_tuple = tuple, "kpnn2_pyg.prior.slots._as_tuple"  # By name, as that module needs pandas.
    torch.serialization.add_safe_globals(
        [_restore_registry, as_tuple, restore_spec, restore_hop, restore_complex]
    )

    # GNU OpenMP hangs in a forked child unless its threads are released first; they restart on use.
    if hasattr(os, "register_at_fork"):
        release = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
        if release is not None:
            os.register_at_fork(before=lambda: release(1))


class _AfterTorch:
    """Lets the other finders import PyTorch, and then sets it up."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _ThenSetUp(spec.loader)  # type: ignore[assignment]
        return spec


class _ThenSetUp:
    """Stands in for PyTorch's loader until that starts its work."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _set_up()

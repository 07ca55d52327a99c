"""Knowledge-primed neural networks on PyTorch Geometric."""

import os as _os
from threading import RLock as _RLock

import lazy_loader as _lazy_loader

from kpnn2_pyg.nn.torch_setup import set_up_torch as _set_up_torch

# The public names are in the stub, which type checkers and editors read too.
_load, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
# Importing parts of one package from several threads at once can fail.
_importing = _RLock()
# A child forked during another thread's import would wait for that thread for ever.
if hasattr(_os, "register_at_fork"):
    _os.register_at_fork(after_in_child=lambda: globals().update(_importing=_RLock()))


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _importing:
        value = globals()[name] = _load(name)
        _set_up_torch()
    return value


_set_up_torch()

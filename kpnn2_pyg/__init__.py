"""Knowledge-primed neural networks on PyTorch Geometric."""

import ast as _ast
import os as _os
from importlib import import_module as _import_module
from pathlib import Path as _Path
from threading import RLock as _RLock

from kpnn2_pyg.collector import collector_paused as _collector_paused
from kpnn2_pyg.nn.torch_setup import set_up_torch as _set_up_torch

# Each public name's module, from the stub that type checkers and editors read too.
_HOMES = {
    alias.name: statement.module
    for statement in _ast.parse(_Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, _ast.ImportFrom)
    for alias in statement.names
}
__all__ = sorted(_HOMES)
# Importing parts of one package from several threads at once can fail.
_importing = _RLock()
# A child forked during another thread's import would wait for that thread for ever.
if hasattr(_os, "register_at_fork"):
    _os.register_at_fork(after_in_child=lambda: globals().update(_importing=_RLock()))


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _importing, _collector_paused():
        if _HOMES[name] == __name__:
            return _import_module(f"{__name__}.{name}")
        value = globals()[name] = getattr(_import_module(_HOMES[name]), name)
        _set_up_torch()
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


_set_up_torch()

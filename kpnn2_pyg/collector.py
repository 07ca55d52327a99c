"""Sparing Python's garbage collector work that would find nothing."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """For making very many objects but little garbage, which it would search again and again."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


# In a forked child, the thread that paused the collector may be gone.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)

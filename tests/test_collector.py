"""Pausing the garbage collector leaves it as it was."""

import gc
import os

import pytest

from kpnn2_pyg.collector import collector_paused


def test_only_the_outermost_pause_resumes_it():
    with collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_pause_collects():
    with collector_paused():
        if (child := os.fork()) == 0:
            os._exit(not gc.isenabled())
    assert os.waitpid(child, 0)[1] == 0

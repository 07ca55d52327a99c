import os
from pathlib import Path

import pytest
import torch

from kpnn2_pyg.prior import slots


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_earlier_priors():
    """A signed prior that outlives its test would make bare layers of the same edges raise."""
    slots._exported.clear()


@pytest.fixture
def kpnn2():
    return pytest.importorskip("kpnn2", reason="oracle: pip install --no-deps kpnn2==0.3.0")


@pytest.fixture
def write(tmp_path):
    def run(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return run


@pytest.fixture(scope="session")
def real():
    """The folder of published priors and data sets."""
    if "KPNN2_PYG_DATA" not in os.environ:
        pytest.skip("set KPNN2_PYG_DATA to the folder that holds real/")
    return Path(os.environ["KPNN2_PYG_DATA"]) / "real"


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)

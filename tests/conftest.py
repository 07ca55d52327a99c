import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def kpnn2():
    return pytest.importorskip("kpnn2", reason="oracle: pip install --no-deps kpnn2==0.3.0")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)

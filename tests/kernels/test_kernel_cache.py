"""The cache of compiled kernels only ever saves time."""

import numba
import pytest
import torch
from numba.core import caching

from kpnn2_pyg.kernels.cpu import blocks, launch


def collects(monkeypatch):
    """Whether a newly compiled kernel works."""
    monkeypatch.setattr(blocks._REORDER, "compiled", {})
    found, order = torch.empty(3), torch.tensor([2, 0, 1], dtype=torch.int32)
    blocks.Blocks(order, order, 1, 3, 3).collect(torch.arange(3.0), found, 1)
    return found.tolist() == [2, 0, 1]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def test_a_cache_that_cannot_be_written_costs_only_time(folder, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(caching.IndexDataCacheFile, "_save_data", full_disk)
    assert collects(monkeypatch) and collects(monkeypatch)


def test_a_damaged_cache_costs_only_time(folder, monkeypatch):
    assert collects(monkeypatch)
    (code,) = folder.rglob("*.nbc")
    code.write_bytes(code.read_bytes()[:100])
    assert collects(monkeypatch)


def test_another_source_or_processor_has_other_files(folder, monkeypatch):
    assert collects(monkeypatch)
    (index,) = folder.rglob("*.nbi")
    revision = launch._revision()
    assert revision in index.name
    codegen = type(launch.cpu_target.target_context.codegen())
    for owner, name, value in [
        (codegen, "magic_tuple", ("other",)),
        (launch.Path, "read_bytes", b""),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda _, value=value: value)
            assert launch._revision.__wrapped__() != revision


def test_the_digest_covers_every_folder_of_kernels(monkeypatch):
    read = []
    monkeypatch.setattr(launch.Path, "read_bytes", lambda path: read.append(path) or b"")
    launch._revision.__wrapped__()
    assert {"activations.py", "lanes.py", "sweeps.py", "steps.py"} <= {path.name for path in read}

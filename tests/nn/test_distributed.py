"""Two ranks under torchrun, on this machine's loopback interface."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kpnn2_pyg as kp

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.distributed.is_available(), reason="needs gloo on Linux"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    script = Path(__file__).with_name("distributed_ranks.py")
    settings = {
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([os.path.dirname(kp.__path__[0]), str(script.parents[1])]),
    }
    done = subprocess.run(
        [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", script],
        cwd=folder,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-8000:]
    return folder


@pytest.fixture
def ranks(folder):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("model", ["stack", "prelu", "loop", "conv", "steady"])
def test_gradients_are_one_process_s_and_nothing_else_travels(model, ranks):
    for found in ranks:
        assert found[model]["error"] < 1e-5
        assert found[model]["exchanges"] == {"c10d::allreduce_": 1}


@pytest.mark.parametrize("difference", ["renamed", "rewired", "larger", "constrained"])
def test_every_rank_refuses_different_priors(difference, ranks):
    for found in ranks:
        message, offenders = found[difference]
        assert "rank 1 has another prior" in message and offenders == [1]


def test_only_ranks_that_synchronise_are_compared(ranks):
    assert all(found["same"] is None and found["own group"] is None for found in ranks)
    assert ranks[1]["unsynchronised"] is None


def test_the_documented_example_learns(folder):
    path = folder / "model.safetensors"
    model = kp.HopStack(kp.load_spec(path))
    kp.load_checkpoint(path, model)
    dataset = kp.PriorDataset(model.spec, *kp.datasets.pbmc())
    batch = next(iter(kp.DataLoader(dataset, len(dataset))))
    assert (model(batch).argmax(dim=1) == batch.y).float().mean() > 0.5

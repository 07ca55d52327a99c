"""A training step on Reactome on a GPU, beside kpnn2 and embedding_bag. See docs/gpu.md."""

import argparse
import copy
from functools import partial

import pandas as pd
import torch
from measure import alternate, load_prior
from torch.utils._pytree import tree_map
from training_step import BUILDERS

from kpnn2_pyg.kernels.support import has_kernel

CONTENDERS = "HopStack", "loop", "embedding_bag", "kpnn2"


def on_gpu(model):
    """With the tensors that the peers hold outside their state."""
    for module in model.cuda().modules():
        for name in ("bags", "mask", "sources", "starts", "inputs", "outputs"):
            if name in vars(module) and type(module).__module__ == "networks":
                setattr(module, name, tree_map(torch.Tensor.cuda, getattr(module, name)))
    return model


def training_step(model, x, **options):
    optimizer = torch.optim.Adam(model.parameters(), **options)
    with torch.no_grad():
        y = torch.randn_like(model(x))
    return partial(update, model, optimizer, x, y)


def update(model, optimizer, x, y):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()


def finished(step):
    step()
    torch.cuda.synchronize()


def peak_megabytes(step):
    finished(step)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    finished(step)
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def captured(model, x):
    """The whole step as one CUDA graph."""
    step = training_step(model, x, fused=True, capturable=True)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    graph.step = step  # Its optimiser and labels must outlive the graph.
    return graph.replay


def measure(models, x, rounds):
    steps = {name: training_step(model, x) for name, model in models.items()}
    memory = {name: peak_megabytes(step) for name, step in steps.items()}
    steps["HopStack in a CUDA graph"] = captured(copy.deepcopy(models["HopStack"]), x)
    ms = alternate({name: partial(finished, step) for name, step in steps.items()}, rounds, 0.1)
    return {
        **{f"{name} (ms)": value for name, value in ms.items()},
        **{f"{name} (MB)": value for name, value in memory.items()},
        "Against kpnn2 (x; goal 3 at 256, 15 from 4,096)": ms["kpnn2"] / ms["HopStack"],
        "Against embedding_bag (x; goal 3)": ms["embedding_bag"] / ms["HopStack"],
        "Share of kpnn2's memory (goal 0.2)": memory["HopStack"] / memory["kpnn2"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[256, 4096, 32768])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not (torch.cuda.is_available() and has_kernel(torch.ones(1, device="cuda"))):
        parser.error("this needs a CUDA device on which Triton works")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")

    edges, inputs = load_prior()
    models = {name: on_gpu(BUILDERS[name](edges)) for name in CONTENDERS}
    columns = {
        batch: measure(models, torch.randn(batch, inputs, device="cuda"), options.rounds)
        for batch in options.batches
    }
    print(pd.DataFrame(columns).round(2).to_string())


if __name__ == "__main__":
    main()

"""Attention over Reactome, forward and backward, beside kpnn2: time and step memory."""

import argparse
import multiprocessing
from pathlib import Path

import kpnn2
import pandas as pd
import torch
from measure import alternate, load_prior, peak_megabytes, start

import kpnn2_pyg as kp

# The library, the layer's options, and whether it may use the CPU kernel.
CONTENDERS = {
    "kpnn2_pyg": (kp, {}, True),
    "portable": (kp, {}, False),
    "portable, chunked": (kp, {"chunk_size": 8192}, False),
    "kpnn2": (kpnn2, {}, False),
    "kpnn2, chunked": (kpnn2, {"chunk_size": 8192}, False),
}


def build(name, options):
    library, extra, fuse = CONTENDERS[name]
    spec = library.parse_adjacency(load_prior()[0])
    layer = library.PackedMultiheadAttention.from_adjacency(
        spec, options.embed, options.heads, add_self_loops=options.self_loops, **extra
    )
    layer.fuse = fuse
    return layer


def attention_step(layer, batch):
    x = torch.randn(batch, layer.query_features, layer.embed_dim, requires_grad=True)
    gradient = torch.randn_like(x)
    return lambda: torch.autograd.grad(layer(x, x, x)[0], [x, *layer.parameters()], gradient)


def step_memory(name, options):
    """How far three steps raise this process's peak resident memory, in MB."""
    torch.set_num_threads(options.threads)
    layer = build(name, options)
    attention_step(layer, 1)()
    step = attention_step(layer, options.batch)
    return peak_megabytes(step)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch": 8, "embed": 32, "heads": 4, "threads": 2, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--self-loops", action="store_true")
    parser.add_argument("--all", action="store_true", help="also the portable and chunked paths")
    options = parser.parse_args()
    start(options.threads)

    names = list(CONTENDERS) if options.all else ["kpnn2_pyg", "kpnn2"]
    steps = {name: attention_step(build(name, options), options.batch) for name in names}
    table = pd.DataFrame({"ms": alternate(steps, options.rounds, seconds=0.3)})
    table["speed (x kpnn2)"] = table.ms["kpnn2"] / table.ms
    if Path("/proc/self/clear_refs").exists():
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            table["MB"] = [pool.apply(step_memory, (name, options)) for name in names]
        table["memory (x kpnn2)"] = table.MB / table.MB["kpnn2"]
    print(table.round(2).to_string())


if __name__ == "__main__":
    main()

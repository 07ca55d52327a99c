"""A training step on Reactome, beside kpnn2 and embedding_bag. See docs/performance.md."""

import argparse
import multiprocessing
from pathlib import Path

import kpnn2
import pandas as pd
import torch
from measure import alternate, load_prior, peak_megabytes, start
from networks import BagNetwork, HopLoop, training_step

import kpnn2_pyg as kp

BUILDERS = {
    "HopStack": lambda edges: kp.HopStack(kp.parse_layered(edges)),
    "loop": lambda edges: HopLoop(kp, kp.parse_layered(edges)),
    "embedding_bag": lambda edges: BagNetwork(kp.parse_layered(edges)),
    "kpnn2": lambda edges: HopLoop(kpnn2, kpnn2.parse_layered(edges)),
    "ReLU loop": lambda edges: HopLoop(kp, kp.parse_layered(edges), torch.nn.ReLU),
    "ReLU kpnn2": lambda edges: HopLoop(kpnn2, kpnn2.parse_layered(edges), torch.nn.ReLU),
}
RATIOS = [
    ("HopStack", "kpnn2"),
    ("HopStack", "embedding_bag"),
    ("loop", "kpnn2"),
    ("ReLU loop", "ReLU kpnn2"),
]


def step_memory(name, batch, threads):
    """How far three steps raise this process's peak resident memory, in MB."""
    torch.set_num_threads(threads)
    edges, inputs = load_prior()
    model = BUILDERS[name](edges)
    training_step(model, torch.randn(1, inputs), False)()
    step = training_step(model, torch.randn(batch, inputs), False)
    return peak_megabytes(step)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 256, 1024])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    start(options.threads)

    edges, inputs = load_prior()
    models = {name: build(edges) for name, build in BUILDERS.items()}
    for fused in (False, True):
        columns = {}
        for batch in options.batches:
            x = torch.randn(batch, inputs)
            steps = {name: training_step(model, x, fused) for name, model in models.items()}
            ms = alternate(steps, options.rounds, seconds=0.3)
            columns[batch] = {
                **{f"{name} (ms)": value for name, value in ms.items()},
                **{f"{ours} against {peer} (x)": ms[peer] / ms[ours] for ours, peer in RATIOS},
            }
        print(f"\nAdam({'fused=True' if fused else ''}), by batch size")
        print(pd.DataFrame(columns).round(2).to_string())

    pair = ["HopStack", "kpnn2"]
    ms = alternate({name: lambda name=name: BUILDERS[name](edges) for name in pair}, 2, seconds=0)
    print(f"\nParse and build: {ms['HopStack']:.0f} ms against kpnn2's {ms['kpnn2']:.0f}", end=" ")
    print(f"({ms['kpnn2'] / ms['HopStack']:.1f}x)")

    if Path("/proc/self/clear_refs").exists():
        batch = max(options.batches)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            ours, peer = (pool.apply(step_memory, (n, batch, options.threads)) for n in pair)
        print(f"Step memory at batch {batch}: {ours:.0f} MB against kpnn2's {peer:.0f}")


if __name__ == "__main__":
    main()

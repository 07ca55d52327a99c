"""A training step on Reactome, beside kpnn2 and embedding_bag. See docs/performance.md."""

import argparse
import ctypes
import multiprocessing
import os
import platform
import re
import statistics
import time
from pathlib import Path

import kpnn2
import pandas as pd
import torch
from networks import BagNetwork, HopLoop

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


def load_prior():
    edges, report = kp.prune(kp.datasets.reactome(), root="output")
    return edges, len(report.kept_inputs)


def training_step(model, x, fused):
    optimizer = torch.optim.Adam(model.parameters(), fused=fused or None)
    y = torch.randn(len(x), 1)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()

    return step


def alternate(calls, rounds, seconds):
    """Median milliseconds per call. Contenders take turns; the first round only warms up."""
    times = {name: [] for name in calls}
    for turn in range(rounds + 1):
        for name, call in calls.items():
            found, deadline = [], time.perf_counter() + seconds
            while len(found) < 3 or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                found.append(time.perf_counter() - start)
            if turn:
                times[name] += found[1:]
    return {name: statistics.median(found) * 1e3 for name, found in times.items()}


def resident_megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def step_memory(name, batch, threads):
    """How far three steps raise this process's peak resident memory, in MB."""
    torch.set_num_threads(threads)
    edges, inputs = load_prior()
    model = BUILDERS[name](edges)
    training_step(model, torch.randn(1, inputs), False)()
    step = training_step(model, torch.randn(batch, inputs), False)
    ctypes.CDLL(None).malloc_trim(0)  # Or memory freed after parsing would hide the step's.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_megabytes("VmRSS")
    for _ in range(3):
        step()
    return resident_megabytes("VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 256, 1024])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    tuning = {k: v for k, v in os.environ.items() if k.startswith(("MALLOC_", "GLIBC_TUNABLES"))}
    print(f"{platform.machine()}, {options.threads} threads, torch {torch.__version__}")
    print(f"Allocator: {tuning or 'defaults'}")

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

"""What ten times the edges or the samples costs: a section of breadth.py. Needs Linux."""

import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import torch
from measure import alternate, resident_megabytes
from networks import training_step
from priors import PRIORS, generated

import kpnn2_pyg as kp


def costs(path, batch, threads):
    """In a process of its own: the time of each stage, and the memory that all of them add."""
    torch.set_num_threads(threads)
    training_step(kp.HopStack(kp.parse_layered(PRIORS["NeST"]())), torch.randn(64, 718))()
    before, found = resident_megabytes("VmRSS"), {}

    def timed(stage, call, argument):
        began = time.perf_counter()
        result = call(argument)
        found[f"{stage} (s)"] = time.perf_counter() - began
        return result

    spec = timed("parse", kp.parse_layered, timed("read", kp.read_edgelist, path))
    step = training_step(kp.HopStack(spec), torch.randn(batch, len(spec.input_nodes)))
    found["step (ms)"] = alternate({"step": step}, 2, seconds=0.5)["step"]
    found["added memory (MB)"] = resident_megabytes("VmHWM") - before
    # The models are kept, or the smaller one alone would be built in the memory of the last.
    kept, times = [], []
    for _ in range(5):
        kept.append(timed("build", kp.HopStack, spec))
        times.append(found.pop("build (s)"))
    found["build (ms)"] = statistics.median(times) * 1e3
    return found


def report(threads):
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Pool(1, maxtasksperchild=1) as pool:

        def run(edges, batch):
            edges.to_csv(path := Path(folder) / "prior.csv", index=False)
            return pool.apply(costs, (path, batch, threads))

        by_edges = [run(generated(size), 64) for size in (500_000, 5_000_000)]
        by_samples = [run(PRIORS["Reactome"](), batch) for batch in (512, 5120)]
    for title, (small, large), shown in [
        ("0.5 and 5 million edges, batch 64", by_edges, slice(None)),
        ("Reactome, batch 512 and 5,120", by_samples, slice(2, 4)),
    ]:
        print(f"\nscaling: {title}")
        for name in list(small)[shown]:
            ratio = large[name] / small[name]
            print(f"  {name:20}{small[name]:10.2f}{large[name]:10.2f}{ratio:8.1f}x")

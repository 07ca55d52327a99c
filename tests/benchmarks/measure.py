"""What the benchmarks share: the prior, timing and memory."""

import ctypes
import os
import platform
import re
import statistics
import time
from pathlib import Path

import torch

import kpnn2_pyg as kp


def start(threads):
    """Fix the threads and the seed, and print the setting."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    tuning = {k: v for k, v in os.environ.items() if k.startswith(("MALLOC_", "GLIBC_TUNABLES"))}
    print(f"{platform.machine()}, {threads} threads, torch {torch.__version__}")
    print(f"Allocator: {tuning or 'defaults'}")


def load_prior():
    edges, report = kp.prune(kp.datasets.reactome(), root="output")
    return edges, len(report.kept_inputs)


def alternate(calls, rounds, seconds):
    """Median milliseconds per call. Contenders take turns; the first round only warms up."""
    times = {name: [] for name in calls}
    for turn in range(rounds + 1):
        for name, call in calls.items():
            found, deadline = [], time.perf_counter() + seconds
            while len(found) < 3 or time.perf_counter() < deadline:
                began = time.perf_counter()
                call()
                found.append(time.perf_counter() - began)
            if turn:
                times[name] += found[1:]
    return {name: statistics.median(found) * 1e3 for name, found in times.items()}


def resident_megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_megabytes(step):
    """How far three steps raise this process's peak resident memory."""
    ctypes.CDLL(None).malloc_trim(0)  # Or memory freed earlier would hide the step's.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_megabytes("VmRSS")
    for _ in range(3):
        step()
    return resident_megabytes("VmHWM") - before

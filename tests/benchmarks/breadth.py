"""Everything users call, beside kpnn2 and the best alternative. See docs/performance.md."""

import argparse
import re
import statistics
import time
from functools import partial

import cases
import reading
import scaling
from measure import start
from priors import PRIORS

# A call that takes longer than this is timed once more only.
SLOW = 0.5


def median_times(calls, clock, seconds):
    """Milliseconds per call. Contenders are warmed up, and then take three turns each."""

    def timed(call):
        began = clock()
        call()
        return clock() - began

    first = {name: timed(call) for name, call in calls.items()}
    times = {name: [] for name in calls}
    for turn in range(3):
        for name, call in calls.items():
            spent = 0 if turn == 0 or min(first[name], *times[name]) < SLOW else seconds
            while spent < seconds:
                times[name].append(timed(call))
                spent += times[name][-1] + 1e-5
    return {name: statistics.median(found) * 1e3 for name, found in times.items()}


def sections():
    yield "start-up", cases.start_up
    yield "files", reading.files
    yield "steady state", cases.steady_states
    for name in PRIORS:
        yield f"{name}: shapes", partial(cases.shapes, name)
    for part in (cases.options, cases.names, cases.tools):
        for name in ("20 nodes", "NeST", "CollecTRI", "Reactome"):
            yield f"{name}: {part.__name__}", partial(part, name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the sections to run")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.1, help="per contender and turn")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, on 1 thread")
    options = parser.parse_args()
    start(1 if options.cpu_time else options.threads)
    for section, make in sections():
        if re.search(options.only, section):
            print(f"\n{section:36}{'ours (ms)':>10}{'kpnn2':>9}{'best other':>12}")
            own_time = options.cpu_time and make is not cases.start_up
            clock = time.process_time if own_time else time.perf_counter
            for title, calls in make():
                ms = median_times(calls, clock, options.seconds)
                ours, theirs = ms.pop(cases.OURS), ms.pop("kpnn2", None)
                line = f"  {title:34}{ours:10.3f}" + (
                    f"{theirs / ours:8.2f}x" if theirs else " " * 9
                )
                if ms:
                    line += f"{min(ms.values()) / ours:11.2f}x {min(ms, key=ms.get)}"
                print(line, flush=True)
    if re.search(options.only, "scaling"):
        scaling.report(options.threads)


if __name__ == "__main__":
    main()

"""How long a ranking takes: python tests/benchmarks/ranking.py

On the example. Wall-clock and CPU seconds of this process; the median of three after a warm-up.
"""

import statistics
import time
from functools import partial

from measure import start

import kpnn2_pyg as kp


def timed(call):
    wall, cpu = time.perf_counter(), time.process_time()
    call()
    return time.perf_counter() - wall, time.process_time() - cpu


def main():
    start(2)
    table, cell_types = kp.datasets.pbmc()
    spec = kp.parse_layered(kp.prune(kp.datasets.reactome(), inputs=table.columns)[0])
    binary = partial(kp.rank_nodes, spec, table, cell_types == "CD19+ B", progress=False)
    ten = partial(kp.rank_nodes, spec, table, cell_types, progress=False)
    print(f"{spec}\nFirst binary ranking, with imports on use: {timed(binary)[0]:.1f} s")
    two_jobs = timed(partial(binary, n_jobs=2))[0]
    print(f"First with n_jobs=2, with starting the workers: {two_jobs:.1f} s")
    calls = {
        "binary": binary,
        "binary, controls=[]": partial(binary, controls=[]),
        "binary, n_jobs=2": partial(binary, n_jobs=2),
        "ten classes": ten,
        "ten classes, n_jobs=2": partial(ten, n_jobs=2),
        "fit_predictor, ten classes": partial(kp.fit_predictor, spec, table, cell_types),
    }
    for name, call in calls.items():
        wall, cpu = map(statistics.median, zip(*(timed(call) for _ in range(3)), strict=True))
        print(f"{name:28}{wall:6.1f} s ({cpu:.1f} CPU s)", flush=True)


if __name__ == "__main__":
    main()

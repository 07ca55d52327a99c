"""Whether rankings can be trusted: python tests/benchmarks/calibration.py [--seed N] [CHECK ...]

On Reactome cut to the example's genes. The seed is fresh unless given. Exits with 1 on a miss.
"""

import argparse
import secrets
import sys
import time

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.stats import sem, spearmanr

import kpnn2_pyg as kp
from kpnn2_pyg.analysis.upstream import upstream_inputs

TABLE, CELL_TYPES = kp.datasets.pbmc()
SPEC = kp.parse_layered(kp.prune(kp.datasets.reactome(), inputs=TABLE.columns)[0])
UPSTREAM = pd.DataFrame(upstream_inputs(SPEC).toarray(), SPEC.registry.names, SPEC.input_nodes)
RECEPTOR = "B Cell Receptor|BCR"


def rank(table, y, random, **options):
    seed = int(random.integers(2**32))
    return kp.rank_nodes(SPEC, table, y, seed=seed, controls=[], progress=False, **options)


def shuffled(random):
    return rank(TABLE, random.permutation((CELL_TYPES == "CD14+ Monocyte").to_numpy()), random)


def sixty_samples(random):
    return rank(TABLE.sample(60, random_state=random), random.permutation(60) < 30, random)


def minority(random):
    return rank(TABLE, random.permutation(len(TABLE)) < 0.05 * len(TABLE), random)


def donors(random, count):
    """Cells dealt to donors of unequal size, each of whom shifts every gene in a way of its own."""
    donor = random.choice(count, len(TABLE), p=random.dirichlet(np.full(count, 10)))
    shifts = random.standard_normal((count, TABLE.shape[1])) * TABLE.std().to_numpy()
    return TABLE + shifts[donor], donor


def grouped(random):
    table, donor = donors(random, 20)
    return rank(table, (random.permutation(20) < 10)[donor], random, groups=donor)


def ten_groups(random):
    table, donor = donors(random, 10)
    return rank(table, (random.permutation(10) < 5)[donor], random, groups=donor)


def within_groups(random):
    """Every donor has a link of its own between genes and label; on average there is none."""
    table, donor = donors(random, 20)
    y = random.random(len(table)) < 0.3
    links = random.standard_normal((20, table.shape[1])) * TABLE.std().to_numpy()
    return rank(table + (y[:, None] - 0.5) * links[donor], y, random, groups=donor)


def ten_classes(random):
    return rank(TABLE, random.permutation(CELL_TYPES.to_numpy()), random)


def skewed_outcome(random):
    return rank(TABLE, random.lognormal(sigma=2, size=len(TABLE)), random)


def null_check(results):
    alarms = sum(bool((result.q < 0.05).any()) for result in results)
    each = [
        np.mean([spearmanr(scores, result.n_inputs).statistic for scores in result.score.values])
        for result in results
    ]
    spearman = f"Spearman {np.mean(each):+.3f} (standard error {sem(each):.3f})"
    p = np.concatenate([result.p.values.ravel() for result in results])
    tails = ", ".join(f"{(p < level).mean():.1e} under {level}" for level in (0.05, 1e-3, 1e-4))
    text = f"{alarms} of {len(results)} runs with q < 0.05; {spearman}; p: {tails}"
    return alarms <= 0.1 * len(results) and abs(np.mean(each)) <= 0.1, text


def planted(random, prevalence=None):
    """The planted node's rank, the discoveries, and those with no planted gene upstream."""
    sizes = UPSTREAM.sum(axis=1)
    for node in random.permutation(sizes.index[sizes.between(6, 25)]):
        if UPSTREAM.loc[:, UPSTREAM.loc[node]].all(axis=1).sum() - 1 <= 10:
            break
    seed = int(random.integers(2**32))
    table, y, weights = kp.simulate(SPEC, node, noise=0.5, prevalence=prevalence, seed=seed)
    result = rank(table, y, random).isel(target=0)
    ties = result.indistinguishable == result.indistinguishable.sel(node=node)
    found = result.node[result.q < 0.05].values
    unrelated = ~UPSTREAM.loc[found, weights.index].any(axis=1)
    return 1 + int((result.score > result.score[ties].max()).sum()), len(found), unrelated.sum()


def planted_binary(random):
    return planted(random, prevalence=0.5)


def planted_check(results):
    ranks, found, unrelated = np.array(results).T
    text = (
        f"first in {(ranks == 1).sum()} of {len(ranks)} trials (worst rank {ranks.max()}); "
        f"{unrelated.sum()} of {found.sum()} discoveries have no planted gene"
    )
    return (ranks == 1).mean() >= 0.8 and unrelated.sum() < 0.1 * found.sum(), text


def b_cells(random):
    """The best rank of a receptor pathway: B cells against the rest, and among all types."""
    binary = rank(TABLE, CELL_TYPES == "CD19+ B", random).sel(target="True")
    among_all = rank(TABLE, CELL_TYPES, random).sel(target="CD19+ B")
    return [
        int(
            result.score.to_pandas()
            .rank(ascending=False)[result.label.str.contains(RECEPTOR).values]
            .min()
        )
        for result in (binary, among_all)
    ]


def b_cell_check(results):
    binary, among_all = np.array(results).T
    return np.max(
        results
    ) <= 5, f"receptor's rank: {binary} against the rest, {among_all} among all"


# Name: a trial, how to judge the trials, their number, and whether it runs without being named.
CHECKS = {
    "shuffled": (shuffled, null_check, 40, True),
    "sixty_samples": (sixty_samples, null_check, 40, True),
    "minority": (minority, null_check, 40, True),
    "grouped": (grouped, null_check, 40, True),
    "planted": (planted, planted_check, 30, True),
    "b_cells": (b_cells, b_cell_check, 3, True),
    "planted_binary": (planted_binary, planted_check, 30, False),
    "ten_groups": (ten_groups, null_check, 20, False),
    "within_groups": (within_groups, null_check, 20, False),
    "ten_classes": (ten_classes, null_check, 20, False),
    "skewed_outcome": (skewed_outcome, null_check, 20, False),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)}")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32))
    parser.add_argument("--runs", type=int, help="trials per check, for a quick look")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(CHECKS):
        parser.error(f"there is no check {', '.join(sorted(unknown))}")
    print(f"Seed {arguments.seed}; {SPEC}", flush=True)
    missed = False
    for number, (name, (trial, judge, runs, usual)) in enumerate(CHECKS.items()):
        if name in arguments.checks or (usual and not arguments.checks):
            began = time.perf_counter()
            streams = np.random.default_rng([arguments.seed, number]).spawn(arguments.runs or runs)
            met, text = judge(Parallel(arguments.jobs)(map(delayed(trial), streams)))
            seconds = time.perf_counter() - began
            print(f"{'met ' if met else 'MISS'} {name}: {text} ({seconds:.0f} s)", flush=True)
            missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

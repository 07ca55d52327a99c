"""Checks on made-up outcomes: is noise left alone, and a planted pathway found? Run by science.py.

Unless a check says otherwise, it uses Reactome cut to the genes of the example.
"""

from functools import cache

import numpy as np
import pandas as pd
import studies
from methods import by_method, listed, rankings
from scipy.stats import spearmanr

import kpnn2_pyg as kp
from kpnn2_pyg.analysis.upstream import upstream_inputs

NULL_RUNS, PLANTED_RUNS = 40, 30
# On all of Reactome, GSEA is too slow for every run.
PEER_RUNS = 10

TABLE, CELL_TYPES = kp.datasets.pbmc()
SPEC = studies.parsed(kp.datasets.reactome(), TABLE)
UPSTREAM = pd.DataFrame(upstream_inputs(SPEC).toarray(), SPEC.registry.names, SPEC.input_nodes)


def shuffled(random):
    return SPEC, TABLE, random.permutation((CELL_TYPES == "CD14+ Monocyte").to_numpy()), {}


def sixty_samples(random):
    return SPEC, TABLE.sample(60, random_state=random), random.permutation(60) < 30, {}


def minority(random):
    return SPEC, TABLE, random.permutation(len(TABLE)) < 0.05 * len(TABLE), {}


def donors(random, count):
    """Cells dealt to donors of unequal size, each of whom shifts every gene in a way of its own."""
    donor = random.choice(count, len(TABLE), p=random.dirichlet(np.full(count, 10)))
    shifts = random.standard_normal((count, TABLE.shape[1])) * TABLE.std().to_numpy()
    return TABLE + shifts[donor], donor


def twenty_groups(random, count=20):
    table, donor = donors(random, count)
    return SPEC, table, (random.permutation(count) < count / 2)[donor], {"groups": donor}


def ten_groups(random):
    return twenty_groups(random, 10)


def within_groups(random):
    """Every donor has a link of its own between genes and label; on average there is none."""
    table, donor = donors(random, 20)
    y = random.random(len(table)) < 0.3
    links = random.standard_normal((20, table.shape[1])) * TABLE.std().to_numpy()
    return SPEC, table + (y[:, None] - 0.5) * links[donor], y, {"groups": donor}


def ten_classes(random):
    return SPEC, TABLE, random.permutation(CELL_TYPES.to_numpy()), {}


def skewed_outcome(random):
    return SPEC, TABLE, random.lognormal(sigma=2, size=len(TABLE)), {}


def unequal_groups(random):
    """20 cases of one cell each, against 380 controls of 20 cells, all drawn from the example."""
    groups = np.repeat(np.arange(400), [1] * 20 + [20] * 380)
    cells = TABLE.sample(len(groups), replace=True, random_state=random).reset_index(drop=True)
    # Exact copies would be joined into one group.
    return SPEC, cells + random.normal(0, 0.01, cells.shape), groups < 20, {"groups": groups}


@cache
def leukaemia():
    table, patients = studies.leukaemia_patients()
    return studies.parsed(kp.datasets.reactome(), table), table, patients


def three_against_three(random, size=6):
    """Patients of the B lineage, on all of Reactome."""
    spec, table, patients = leukaemia()
    drawn = table[patients["lineage"] == "B"].sample(size, random_state=random)
    return spec, drawn, np.arange(size) % 2 == 0, {}


def four_pairs(random):
    spec, table, y, _ = three_against_three(random, 8)
    pairs = np.arange(8) // 2
    shifts = random.standard_normal((4, table.shape[1])) * table.std().to_numpy()
    return spec, table + shifts[pairs], y, {"groups": pairs}


def within_lineage(random):
    """BCR/ABL, which occurs in the B lineage only, shuffled within each lineage."""
    spec, table, patients = leukaemia()
    y = (patients["mol.biol"] == "BCR/ABL").groupby(patients["lineage"])
    return spec, table, y.transform(random.permutation), {"covariates": patients["lineage"]}


SETTINGS = [
    *(shuffled, sixty_samples, minority, twenty_groups, ten_groups, within_groups, ten_classes),
    *(skewed_outcome, unequal_groups, three_against_three, four_pairs, within_lineage),
]


def no_signal(random, peers, run):
    """Of ten classes, all count against us, and only the first against the other methods."""

    def trial(case, random):
        spec, table, y, design = case[0](random)
        return rankings(spec, table, y, random, peers * (case[1] < PEER_RUNS), **design)

    for setting in SETTINGS:
        results = run(trial, [(setting, number) for number in range(NULL_RUNS)], random)
        least = by_method(results, lambda nodes: nodes.attrs.get("any_q", nodes["q"].min()))
        alarms = {method: sum(q < 0.05 for q in values) for method, values in least.items()}
        ours = [found["ours"] for found in results]
        tie = np.mean([spearmanr(nodes["score"], nodes["n_inputs"]).statistic for nodes in ours])
        shown = {method: f"{alarms[method]} of {len(runs)}" for method, runs in least.items()}
        text = f"{setting.__name__}: runs with a discovery: {listed(shown)}"
        yield alarms["ours"] <= 0.1 * len(results), f"{text}; score and size: Spearman {tie:+.2f}"


def pathway(random):
    """One of 6 to 25 genes, which at most 10 others hold entirely."""
    sizes = UPSTREAM.sum(axis=1)
    for node in random.permutation(sizes.index[sizes.between(6, 25)]):
        if UPSTREAM.loc[:, UPSTREAM.loc[node]].all(axis=1).sum() - 1 <= 10:
            return node
    raise LookupError("The prior has no such pathway.")


def planted(random, peers, run):
    """Independent normal genes. The noise has half the standard deviation of the signal."""

    def trial(kind, random):
        node, seed = pathway(random), int(random.integers(2**32))
        options = {"samples": 2000} if kind == "product" else {}
        prevalence = 0.5 if kind == "cut at the median" else None
        table, y, weights = kp.simulate(SPEC, node, prevalence=prevalence, seed=seed, **options)
        if kind == "product":
            first, second = np.array_split(random.permutation(weights.index), 2)
            y = table[first].sum(axis=1) * table[second].sum(axis=1)
            y = y / y.std() + random.normal(0, 0.5, len(y))
        found = rankings(SPEC, table, y, random, peers)
        ours = found["ours"]
        ties = ours["indistinguishable"] == ours["indistinguishable"][node]
        passed = ours.index[ours["q"] < 0.05]
        return {
            **{method: nodes["rank"][ties].min() for method, nodes in found.items()},
            "passed": node in passed,
            "discoveries": len(passed),
            "unrelated": (~UPSTREAM.loc[passed, weights.index].any(axis=1)).sum(),
        }

    for kind in ("sum with mixed signs", "cut at the median", "product"):
        found = pd.DataFrame(run(trial, [kind] * PLANTED_RUNS, random))
        first, total = (found[["ours", *peers]] == 1).sum(), found.sum()
        text = (
            f"{kind}: of {len(found)} trials, first in: {listed(first)}; our worst rank "
            f"{found['ours'].max()}, q < 0.05 in {total['passed']}; {total['unrelated']} of "
            f"{total['discoveries']} discoveries hold no planted gene"
        )
        is_clean = total["unrelated"] < 0.1 * total["discoveries"]
        yield first["ours"] >= 0.8 * len(found) and is_clean, text


CHECKS = [no_signal, planted]

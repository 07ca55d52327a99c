"""Checks on published studies: is the known answer found, and little else? Run by science.py."""

import numpy as np
import pandas as pd
import studies
from methods import listed, rankings

from kpnn2_pyg.analysis.upstream import node_members

KNOWN = ("p53", "leukaemia", "influenza", "kang", "b_cells")
MUST_PASS = ("leukaemia", "b_cells")
RANDOM_SETS, SUBSETS = 200, 10


def ranked(study, random, peers, edges=None, rows=slice(None), **options):
    table = study.table.iloc[rows]
    spec = studies.parsed(study.edges if edges is None else edges, table)
    design = {"groups": study.groups, "covariates": study.covariates}
    return rankings(spec, table, study.y, random, peers, **design, **options)


def best_known(study, nodes):
    return nodes[nodes.index.isin(study.known)].sort_values("rank").iloc[0]


def known_answers(random, peers, run):
    def trial(name, random):
        return ranked(getattr(studies, name)(), random, peers, permutations=1000)

    ranks = []
    for name, found in zip(KNOWN, run(trial, KNOWN, random), strict=True):
        study, ours = getattr(studies, name)(), found["ours"]
        best = {method: best_known(study, nodes) for method, nodes in found.items()}
        themes = ours.sort_values("rank")["theme"].unique().tolist()
        theme = 1 + themes.index(best["ours"]["theme"])
        q = ours["q"][ours.index.isin(study.known)].min()
        ranks.append({method: row["rank"] for method, row in best.items()})
        met = best["ours"]["rank"] <= 25 and theme <= 5 and best["ours"]["direction"] != "down"
        shown = {method: f"{row['rank']} ({row['direction']})" for method, row in best.items()}
        text = f"{name}: rank {listed(shown)}; our theme {theme}, our q {q:.2g}"
        yield met and (q < 0.05 or name not in MUST_PASS), text
    medians = pd.DataFrame(ranks).median()
    yield medians["ours"] <= 2, f"median rank: {listed(medians, '{:g}')}"


def subsets(random, peers, run):
    """Kang has two donors, so it has no subsets. The mice are drawn with their sex."""
    names = [name for name in KNOWN if name != "kang"]

    def trial(case, random):
        study, size = getattr(studies, case[0])(), case[1]
        while True:
            sides = (np.flatnonzero(study.y == side) for side in (False, True))
            rows = np.concatenate([random.choice(side, size, replace=False) for side in sides])
            if (
                study.covariates is None
                or len(study.covariates.iloc[rows[:size]].value_counts()) > 1
            ):
                break
        found = ranked(study, random, peers, rows=rows)
        return {method: best_known(study, nodes)["rank"] for method, nodes in found.items()}

    for size in (5, 3):
        cases = [(name, size) for name in names for _ in range(SUBSETS)]
        ranks = pd.DataFrame(run(trial, cases, random), [name for name, _ in cases])
        each = listed(ranks["ours"].groupby(level=0, sort=False).median(), "{:g}")
        text = f"{size} against {size}: median rank {listed(ranks.median(), '{:g}')} (ours: {each})"
        yield ranks["ours"].median() <= 3, text


def random_sets(random, peers, run):
    """The added sets have the sizes of real nodes, and genes from those of the prior."""
    names = (*KNOWN, "airway")

    def trial(name, random):
        study = getattr(studies, name)()
        spec = studies.parsed(study.edges, study.table)
        sizes = np.diff(node_members(spec).indptr)
        sizes = random.choice(sizes[(sizes >= 5) & (sizes <= 200)], RANDOM_SETS)
        added = [
            (gene, f"random {number}")
            for number, size in enumerate(sizes)
            for gene in random.choice(spec.input_nodes, size, replace=False)
        ]
        added = pd.DataFrame(added, columns=["source", "target"])
        return ranked(study, random, peers, pd.concat([study.edges, added]), permutations=1000)

    for name, found in zip(names, run(trial, names, random), strict=True):
        passed = pd.DataFrame({method: nodes["q"] < 0.05 for method, nodes in found.items()})
        is_random = passed.index.str.startswith("random ")
        false, real = passed[is_random].sum(), passed[~is_random].mean()
        text = f"{name}: random sets at q < 0.05: {listed(false)}; real: {listed(real, '{:.1%}')}"
        yield false["ours"] <= 4 and real["ours"] <= 0.15, text


CHECKS = [known_answers, subsets, random_sets]

"""Does a true prior pay in prediction, and a useless one cost nothing? Run by science.py."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import studies
from methods import listed
from scipy.sparse import csr_array
from sklearn import linear_model, metrics, model_selection, pipeline, preprocessing
from sklearn.base import clone
from sklearn.multiclass import OneVsRestClassifier

import kpnn2_pyg as kp
from kpnn2_pyg.analysis.upstream import node_members

GENES, NEW_SAMPLES, DRAWS = 4000, 1000, 10
# The least R², for the number of samples and the kind of data.
PLANTED = {(150, "normal"): 0.60, (500, "normal"): 0.74, (500, "real"): 0.72, (500, "steps"): 0.48}


def baselines(is_regression, table):
    """Ridge and lasso on standardised inputs, and ridge on the inputs as they are.

    Each chooses its penalty on held-out training samples.
    """
    if is_regression:
        ridge = linear_model.RidgeCV(np.logspace(-1, 6, 29))
        lasso = linear_model.LassoCV(cv=3, alphas=30, eps=1e-2)
    else:
        folds = (
            3
            if len(table) < 1000
            else model_selection.ShuffleSplit(1, test_size=0.3, random_state=0)
        )
        ridge = linear_model.LogisticRegression(max_iter=300)
        ridge = model_selection.GridSearchCV(ridge, {"C": [1e-3, 1e-2, 0.1, 1, 10]}, cv=folds)
        lasso = linear_model.LogisticRegression(l1_ratio=1, solver="liblinear", tol=1e-2)
        penalties = {"estimator__C": [0.03, 0.1, 0.3, 1]}
        lasso = model_selection.GridSearchCV(OneVsRestClassifier(lasso), penalties, cv=folds)
    # Centring would make single-cell data dense, and the lasso ten times slower.
    as_sparse = (
        preprocessing.StandardScaler(with_mean=False),
        preprocessing.FunctionTransformer(csr_array),
    )
    as_dense, is_sparse = [preprocessing.StandardScaler()], (table == 0).mean(axis=None) > 0.5
    return {
        "ridge": pipeline.make_pipeline(preprocessing.StandardScaler(), ridge),
        "unscaled ridge": clone(ridge),
        "lasso": pipeline.make_pipeline(*(as_sparse if is_sparse else as_dense), lasso),
    }


def predictions(specs, train, y, new, peers):
    is_regression = y.dtype.kind == "f"
    found = {
        name: kp.fit_predictor(spec, train, y).predict(new)["prediction"].to_numpy()
        for name, spec in specs.items()
    }
    inputs = list(specs["ours"].input_nodes)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, model in baselines(is_regression, train).items() if peers else ():
            found[name] = model.fit(train[inputs], y).predict(new[inputs])
    return found


@cache
def real_expression():
    cells = studies.pancreas()[0]
    cells = cells.loc[:, cells.columns.isin(kp.datasets.reactome()["source"])]
    cells = cells[(cells > 0).sum().nlargest(GENES).index]
    return (cells - cells.mean()) / cells.std()


def two_pathways(random, peers, run):
    """Two pathways of 10 to 25 genes each give a sum with random signs. R² can reach 0.80."""

    def trial(case, random):
        (samples, kind), edges = case, kp.datasets.reactome()
        if kind == "real":
            table = real_expression().sample(samples + NEW_SAMPLES, random_state=random)
        else:
            genes = random.choice(sorted(set(edges["source"]) - set(edges["target"])), GENES, False)
            table = pd.DataFrame(
                random.standard_normal((samples + NEW_SAMPLES, GENES)), None, genes
            )
        spec = studies.parsed(edges, table)
        members, signal = node_members(spec), 0
        sizes = np.diff(members.indptr)
        for node in random.choice(np.flatnonzero((sizes >= 10) & (sizes <= 25)), 2, False):
            genes = np.array(spec.input_nodes)[members[[node]].indices]
            total = table[genes] @ random.choice([-1, 1], len(genes))
            total = (total > 0).astype(float) if kind == "steps" else total
            signal = signal + total / total.std()
        y = signal + random.normal(0, signal.std() / 2, len(signal))
        specs = {"ours": spec, "rewired": kp.rewire(spec, int(random.integers(2**31)))}
        found = predictions(specs, table[:samples], y[:samples], table[samples:], peers)
        return {name: metrics.r2_score(y[samples:], values) for name, values in found.items()}

    for case, least in PLANTED.items():
        found = pd.DataFrame(run(trial, [case] * DRAWS, random))
        gain = found["ours"] - found["rewired"]
        text = f"{case[0]} samples, {case[1]}: R² {listed(found.mean(), '{:.3f}')}"
        met = found["ours"].mean() >= least and gain.mean() > 2 * gain.sem()
        yield met, f"{text}; our standard error {found['ours'].sem():.3f}"


def real_studies():
    edges, (table, patients) = kp.datasets.reactome(), studies.leukaemia_patients()
    subtypes = patients["mol.biol"][patients.groupby("mol.biol").transform("size") >= 5]
    cells, types = studies.pancreas()
    return {
        "PBMC": (edges, *kp.datasets.pbmc()),
        "pancreas": (edges, cells, types),
        "NeST": studies.nest(),
        "p53": (*studies.p53()[:2], studies.p53().y.astype(str)),
        "leukaemia subtypes": (edges, table.loc[subtypes.index], subtypes),
    }


def real_outcomes(random, peers, run):
    """Five folds, four times over for small studies. The standard error is over samples."""

    def trial(case, random):
        spec, table, y, (train, new) = case
        found = predictions({"ours": spec}, table.iloc[train], y.iloc[train], table.iloc[new], True)
        found, truth = pd.DataFrame(found, y.index[new]), y.iloc[new]
        if y.dtype.kind == "f":
            return 1 - found.sub(truth, axis=0) ** 2 / y.var()
        return found.eq(truth.astype(str), axis=0)

    for name, (edges, table, y) in real_studies().items():
        spec, is_regression = studies.parsed(edges, table), y.dtype.kind == "f"
        kind = model_selection.RepeatedKFold
        kind = kind if is_regression else model_selection.RepeatedStratifiedKFold
        folds = kind(n_repeats=4 if len(y) < 200 else 1, random_state=int(random.integers(2**31)))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The least populated class")
            cases = [(spec, table[list(spec.input_nodes)], y, rows) for rows in folds.split(y, y)]
        found = pd.concat(run(trial, cases, random)).groupby(level=0).mean()
        means = found.mean()
        error = found[means.drop("ours").idxmax()].sem()
        text = f"{name}: {'R²' if is_regression else 'accuracy'} {listed(means, '{:.3f}')}"
        yield means["ours"] >= means.max() - error, f"{text}; standard error {error:.3f}"


CHECKS = [two_pathways, real_outcomes]

"""Calibrated rankings of a prior's nodes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from scipy.sparse import csr_array
from tqdm import tqdm

from kpnn2_pyg.analysis.outcome import Contrast
from kpnn2_pyg.analysis.prediction.predictor import Factory
from kpnn2_pyg.analysis.prediction.training import Recipe, seeds
from kpnn2_pyg.analysis.preparation.raw_data import for_training
from kpnn2_pyg.analysis.ranking.crossfit import Fit, Wiring, fit_fold
from kpnn2_pyg.analysis.ranking.driving import above_average, stored_inputs
from kpnn2_pyg.analysis.ranking.folds import checked_folds, draw_folds
from kpnn2_pyg.analysis.ranking.performance import metrics
from kpnn2_pyg.analysis.ranking.statistics.design import as_units, comparisons
from kpnn2_pyg.analysis.ranking.statistics.enrichment import directions
from kpnn2_pyg.analysis.ranking.statistics.findings import Findings, find
from kpnn2_pyg.analysis.ranking.stored import FORMAT
from kpnn2_pyg.analysis.samples import Samples, as_samples
from kpnn2_pyg.analysis.upstream import computed_nodes, first_alike, node_members
from kpnn2_pyg.arguments import is_integer, name_collection, require
from kpnn2_pyg.errors import Kpnn2Error, advice, brief, preview
from kpnn2_pyg.prior.edit.rewiring import rewire
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices
from kpnn2_pyg.version import __version__

CONTROLS = ("linear", "rewired")

_DIMS = "target", "node"
_TOP = 20
_PARSIMONY = 0.02
_FOLDS, _WEIGHTS, _WIRING, _CHANCE = range(4)


def rank_nodes(
    spec: Spec,
    data: Any,
    y: Any,
    *,
    groups: Any = None,
    covariates: Any = None,
    reference: Any = None,
    within: Any = None,
    task: str | None = None,
    counts: str | None = None,
    folds: int | None = None,
    repeats: int = 3,
    controls: Iterable[str] = CONTROLS,
    model: Factory | None = None,
    steps: int | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
    device: str | torch.device = "cpu",
    progress: bool = True,
    **table_options: Any,
) -> xr.Dataset:
    """Find the nodes whose inputs carry more of the signal than their number explains.

    A discovery, with a small ``q``, both follows ``y`` and stands out from the other inputs.
    Beside that stands what a network on the prior finds in held-out samples.

    Parameters
    ----------
    spec
        A layered or a cyclic prior. Every node that is not an input is ranked.
    data, table_options
        A DataFrame, AnnData or DataArray; ``layer``, ``use_raw``, ``sample_dim`` and
        ``feature_dim`` as for `PriorDataset`. NaN and infinity are missing values. A dict of
        tables holds several assays of the same samples.
    y, groups
        A Series (joined by sample name), an ``obs`` column's name, or an array. Samples of one
        group, such as a donor, count as one in the test and share a fold. ``y`` may also be
        a `Survival`.
    covariates
        What the test allows for, such as batch, sex or age: a DataFrame, a list of ``obs``
        columns, or one covariate in any form that ``y`` takes.
    reference
        The control class. Without it, each of three or more classes is compared with all others.
    within
        A cell type or other stratum for each sample. The comparison is then made inside each.
    task
        ``"classification"`` or ``"regression"``. Needed if ``y`` holds several whole numbers.
    counts
        For raw counts of all genes: ``"bulk"`` (median of ratios, without unexpressed genes),
        ``"log"`` (log(1 + counts per 10,000), for cells), or ``"auto"`` to choose by the values.
    folds, repeats
        Each repeat draws new folds: 5, or fewer if there are too few groups.
    controls
        Models to compare performance with: ``"linear"``, ``"rewired"``. They change no score.
    model
        A function from a spec to a new module that is called like `HopStack`.
    steps
        Optimiser steps, where the network needs any: 100, and more above 1,000 samples.
    seed
        Decides the permutations, the folds and the training.
    n_jobs
        As in joblib, whose active backend runs the fits. It changes no result.
    device
        Where the networks are trained.
    progress
        Whether to show a progress bar.

    Returns
    -------
    A Dataset with ``score``, ``p``, ``q``, ``direction``, ``theme``, ``correlation``, ``reliance``
    and ``stability`` over ``(target, node)``, and the ``performance`` of the network and controls.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "c", "d"], "target": ["P", "P", "Q", "Q"]})
    >>> spec = kp.parse_layered(edges)
    >>> table, y, _ = kp.simulate(spec, "Q", samples=200)
    >>> ranking = kp.rank_nodes(spec, table, y, repeats=1, controls=[], progress=False)
    >>> ranking.score.idxmax("node").item()
    'Q'
    """
    controls = _checked_controls(controls)
    require(spec, Spec, "spec")
    data, table_options, normalisation = for_training(spec, data, table_options, counts)
    design = {"reference": reference, "groups": groups, "covariates": covariates, "within": within}
    samples = as_samples(spec, data, y, table_options, task=task, **design)
    spec = samples.spec
    folds = checked_folds(samples, folds, repeats, "samples" if groups is None else "groups")
    recipe = Recipe.checked(model, steps, device, len(samples.inputs))
    outcome, members = samples.outcome, node_members(spec)
    contrasts, tested = map(list, zip(*comparisons(samples), strict=True))
    splits = [draw_folds(samples, folds, seeds(seed, _FOLDS, r)) for r in range(repeats)]

    jobs: list[Any] = [
        (
            find,
            (units, _plain(samples, contrast), samples.inputs, members, seeds(seed, _CHANCE)),
            {},
        )
        for contrast, units in zip(contrasts, tested, strict=True)
    ]
    for repeat, split in enumerate(splits):
        models: dict[str, Any] = {"prior": Wiring(spec, members), **dict.fromkeys(controls)}
        if "rewired" in controls:
            rewired = rewire(spec, int(seeds(seed, _WIRING, repeat).generate_state(1)[0]))
            models["rewired"] = Wiring(rewired, node_members(rewired))
        starts = seeds(seed, _WEIGHTS, repeat).generate_state(folds).tolist()
        jobs += [
            (fit_fold, (models, samples, contrasts, fold, recipe, start), {})
            for fold, start in zip(split, starts, strict=True)
        ]
    done = _run(jobs, n_jobs, progress)
    findings = done[: len(contrasts)]
    fits = [done[first : first + folds] for first in range(len(contrasts), len(done), folds)]

    varying = np.flatnonzero(np.any([np.isfinite(found.z) for found in findings], axis=0))
    coordinates = _node_coordinates(spec, members[:, varying])
    targets = [contrast.name for contrast in contrasts]
    top = int(np.clip(len(coordinates["node"]) // 10, 1, _TOP))
    result = xr.Dataset(
        {
            **_tested_variables(findings, coordinates["node"]),
            **_held_out_variables(fits, coordinates["n_inputs"][1], top),
            "performance": _performance(fits, samples, splits),
            "inputs": stored_inputs(spec, members, findings),
        },
        {"target": targets, **coordinates, "repeat": np.arange(repeats)},
    )
    if within is not None:
        result.coords["within"] = "target", np.array([c.within for c in contrasts], dtype=object)
    if samples.assays:
        result["assay_share"] = _assay_shares(samples, members, findings)
    classes = outcome.classes or ()
    result.attrs = {
        "format": FORMAT,
        "version": __version__,
        "fingerprint": spec.fingerprint,
        "task": outcome.task,
        "outcome": outcome.name,
        "reference": classes[0] if outcome.has_reference else "",
        "counts": normalisation.method,
        "covariates": ", ".join(samples.covariates),
        "paired": int(all(units.is_paired for units in tested)),
        "extreme_samples": ", ".join(samples.extreme),
        "n_samples": len(samples.inputs),
        "n_groups": int(samples.groups.max()) + 1,
        # The classic netCDF format has no 64-bit integers.
        "seed": int(seed) if seed < 2**31 else str(seed),
        "folds": folds,
        "repeats": int(repeats),
        "steps": recipe.steps,
        "top": top,
        "network": "default" if model is None else getattr(model, "__name__", "custom"),
        "device": str(recipe.device),
    }
    return result


def _plain(samples: Samples, contrast: Contrast) -> Any:
    """What `find` needs to state effects in the outcome's own terms."""
    outcome = samples.outcome
    if outcome.follow_up is not None:
        return float(outcome.follow_up.events[contrast.used].mean())
    return None if outcome.classes else as_units(samples, contrast._replace(y=outcome.values))


def _assay_shares(samples: Samples, members: csr_array, findings: list[Findings]) -> xr.DataArray:
    """The sum of the ``share`` that `drivers` gives each of an assay's inputs."""
    owners = pd.get_dummies(pd.Series(samples.assays)[list(samples.spec.input_nodes)], dtype=float)
    found = []
    for z, pairs in ((one.z, one.pair_shares) for one in findings):
        single = members @ (np.nan_to_num(above_average(z))[:, None] * owners.to_numpy())
        found.append(
            np.where(np.diff(pairs.indptr)[:, None] > 0, pairs @ owners.to_numpy(), single)
        )
    shares = np.array(found) / np.sum(found, axis=2, keepdims=True).clip(min=1e-300)
    return xr.DataArray(shares, {"assay": owners.columns.to_numpy(object)}, (*_DIMS, "assay"))


def _checked_controls(controls: Any) -> list[str]:
    names = name_collection(controls, "controls")
    if unknown := [name for name in names if name not in CONTROLS]:
        raise Kpnn2Error(f"`controls` holds {preview(unknown)}. Choose from {preview(CONTROLS)}.")
    return [name for name in CONTROLS if name in names]


def _run(jobs: list[Any], n_jobs: int | None, progress: bool) -> list[Any]:
    from joblib import Parallel
    from joblib.parallel import get_active_backend

    if n_jobs is not None and (not is_integer(n_jobs) or n_jobs == 0):
        raise Kpnn2Error(
            advice("`n_jobs` must be a number of processes or -1, not {}.", brief(n_jobs))
        )
    streams = get_active_backend()[0].supports_return_generator
    parallel = Parallel(n_jobs, return_as="generator" if streams else "list")
    hidden = not require(progress, bool, "progress")
    return list(tqdm(parallel(jobs), "Ranking", len(jobs), unit="task", disable=hidden))


def _node_coordinates(spec: Spec, members: csr_array) -> dict[str, Any]:
    nodes, first = np.array(computed_nodes(spec), dtype=object), first_alike(members)
    return {
        "node": nodes,
        "label": ("node", spec.labels.loc[nodes].to_numpy(dtype=object)),
        "n_inputs": ("node", np.diff(members.indptr).astype(np.int64)),
        "indistinguishable": ("node", nodes[first]),
        "n_indistinguishable": ("node", np.bincount(first)[first] - 1),
    }


def _tested_variables(findings: list[Findings], nodes: np.ndarray) -> dict[str, Any]:
    from scipy.stats import false_discovery_control

    def stacked(field: str) -> np.ndarray:
        return np.stack([getattr(found, field) for found in findings])

    p = stacked("p")
    # Over the whole table alone, targets with many discoveries would lend some to those with none.
    overall = false_discovery_control(p.ravel()).reshape(p.shape)
    return {
        "score": (_DIMS, stacked("score")),
        "p": (_DIMS, p),
        "q": (_DIMS, np.maximum(overall, false_discovery_control(p, axis=1))),
        "direction": (_DIMS, directions(stacked("balance"))),
        "theme": (_DIMS, nodes[stacked("leaders")]),
        **{
            field: (_DIMS, stacked(field))
            for field in ("balance", "combination", "p_chance", "p_competitive")
        },
        "perfect_p": ("target", stacked("perfect_p")),
    }


def _held_out_variables(fits: list[list[Fit]], sizes: Indices, top: int) -> dict[str, Any]:
    correlation, weight, reliance = (
        np.array([[getattr(fit, field) for fit in repeat] for repeat in fits])
        for field in ("correlation", "weight", "reliance")
    )
    correlation = (correlation * weight).sum(axis=1) / weight.sum(axis=1).clip(min=1e-300)
    # A node's ancestors see all that it sees. Of two that predict alike, prefer the specific one.
    score = correlation * np.maximum(sizes, 1) ** -_PARSIMONY
    leading = (score >= np.sort(score, axis=2)[:, :, [-top]]) & (score > 0)
    return {
        "correlation": (_DIMS, correlation.mean(axis=0)),
        "reliance": (_DIMS, reliance.mean(axis=(0, 1))),
        "stability": (_DIMS, leading.mean(axis=0)),
        "repeat_score": (("repeat", *_DIMS), score),
    }


def _performance(
    fits: list[list[Fit]], samples: Samples, splits: list[list[Indices]]
) -> xr.DataArray:
    found = {
        model: [
            metrics(samples.outcome, split, [fit.estimates[model] for fit in repeat])
            for repeat, split in zip(fits, splits, strict=True)
        ]
        for model in fits[0][0].estimates
    }
    return xr.DataArray(
        [[list(repeat.values()) for repeat in repeats] for repeats in found.values()],
        {"model": list(found), "metric": list(found["prior"][0])},
        ("model", "repeat", "metric"),
    )

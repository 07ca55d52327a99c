"""Calibrated rankings of a prior's nodes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xarray as xr
from tqdm import tqdm

from kpnn2_pyg.analysis.crossfit import Fit, draw_folds, fit_network, perfect_z
from kpnn2_pyg.analysis.evidence import Floats
from kpnn2_pyg.analysis.performance import fit_linear, metrics
from kpnn2_pyg.analysis.predictor import Factory, computed_nodes
from kpnn2_pyg.analysis.samples import Samples, as_samples
from kpnn2_pyg.analysis.training import Recipe, seeds
from kpnn2_pyg.analysis.upstream import first_alike, upstream_inputs
from kpnn2_pyg.arguments import is_integer, name_collection, positive_integer, require
from kpnn2_pyg.errors import Kpnn2Error, brief, preview
from kpnn2_pyg.prior.rewiring import rewire
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices
from kpnn2_pyg.version import __version__

CONTROLS = ("linear", "rewired")
FORMAT = 1
MAX_FITS = 10_000

_FEWEST_FOLDS, _USUAL_FOLDS = 3, 5
_TOP = 20
_PARSIMONY = 0.02
_FOLDS, _WEIGHTS, _WIRING = range(3)


def rank_nodes(
    spec: Spec,
    data: Any,
    y: Any,
    *,
    groups: Any = None,
    task: str | None = None,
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
    """Test every non-input node: does its activity predict ``y`` in samples held out of training?

    Gives ``score``, ``p``, ``q``, ``reliance`` and ``stability`` over ``(target, node)``, and the
    held-out ``performance`` of the network and its controls. A small ``q`` shows prediction, not
    causation.

    Parameters
    ----------
    data, table_options
        A DataFrame, AnnData or DataArray; ``layer``, ``use_raw``, ``sample_dim`` and
        ``feature_dim`` as for `PriorDataset`. NaN and infinity are missing values.
    y, groups
        A Series (joined by sample name), an ``obs`` column's name, or an array. Samples of one
        group, such as a donor, share a fold and count as one in the test.
    task
        ``"classification"`` or ``"regression"``. Needed if ``y`` holds several whole numbers.
    folds, repeats
        Each repeat draws new folds: 5, or fewer if there are too few groups.
    controls
        Models to compare performance with: ``"linear"``, ``"rewired"``. They change no score.
    model
        A function from a spec to a new module that is called like `HopStack`.
    steps
        Optimiser steps on the nodes' losses: 100, and more above 1,000 samples.
    n_jobs
        As in joblib, whose active backend runs the fits. It changes no result.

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
    samples = as_samples(require(spec, Spec, "spec"), data, y, groups, task, table_options)
    folds = _checked_folds(samples, folds, repeats, "samples" if groups is None else "groups")
    recipe = Recipe.checked(model, steps, device, len(samples.inputs))
    node_coordinates = _node_coordinates(spec, samples)
    splits = [draw_folds(samples, folds, seeds(seed, _FOLDS, r)) for r in range(repeats)]

    jobs: dict[tuple[str, int, int], Any] = {}
    perfect = []
    for repeat, split in enumerate(splits):
        priors = {"prior": spec}
        if "rewired" in controls:
            priors["rewired"] = rewire(spec, int(seeds(seed, _WIRING, repeat).generate_state(1)[0]))
        for fold in range(folds):
            order = split[fold + 1 :] + split[: fold + 1]
            perfect.append(perfect_z(samples, order))
            start = int(seeds(seed, _WEIGHTS, repeat, fold).generate_state(1)[0])
            for name, prior in priors.items():
                arguments = prior, samples, order, recipe, start, name == "prior"
                jobs[name, repeat, fold] = fit_network, arguments, {}
            if "linear" in controls:
                jobs["linear", repeat, fold] = fit_linear, (samples, order), {}
    fits = dict(zip(jobs, _run(list(jobs.values()), n_jobs, progress), strict=True))
    by_model = {
        name: [[fits[name, repeat, fold] for fold in range(folds)] for repeat in range(repeats)]
        for name in ("prior", *controls)
    }

    outcome = samples.outcome
    top = int(np.clip(len(computed_nodes(spec)) // 10, 1, _TOP))
    result = xr.Dataset(
        _node_variables(by_model["prior"], node_coordinates["n_inputs"][1], top),
        {"target": list(outcome.targets), **node_coordinates, "repeat": np.arange(repeats)},
    )
    result["perfect_p"] = "target", _p_value(np.mean(perfect, axis=0))
    result["performance"] = _performance(by_model, samples, splits)
    classes = outcome.classes or ()
    result.attrs = {
        "format": FORMAT,
        "version": __version__,
        "fingerprint": spec.fingerprint,
        "task": "binary" if len(classes) == 2 else "multiclass" if classes else "continuous",
        "outcome": outcome.name,
        "reference": classes[0] if len(classes) == 2 else "",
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


def _checked_controls(controls: Any) -> list[str]:
    names = name_collection(controls, "controls")
    if unknown := [name for name in names if name not in CONTROLS]:
        raise Kpnn2Error(f"`controls` holds {preview(unknown)}. Choose from {preview(CONTROLS)}.")
    return [name for name in CONTROLS if name in names]


def _checked_folds(samples: Samples, folds: Any, repeats: Any, units: str) -> int:
    count, outcome = samples.groups.max() + 1, samples.outcome
    pairs = np.unique(np.stack([samples.groups, outcome.values]), axis=1)
    # A fold needs two labels to compare: of two groups, or within one.
    each = 1 if pairs.shape[1] > count else 2
    most = count // each
    if most < _FEWEST_FOLDS:
        raise Kpnn2Error(
            f"Learning and testing need at least {each * _FEWEST_FOLDS} {units}, but there are "
            f"{count}. To train without a test, use fit_predictor."
        )
    folds = min(_USUAL_FOLDS, most) if folds is None else folds
    if not _FEWEST_FOLDS <= positive_integer(folds, "folds") <= most:
        raise Kpnn2Error(
            f"With {count:,} {units}, `folds` must be from {_FEWEST_FOLDS} to {most}, not {folds}."
        )
    if folds * positive_integer(repeats, "repeats") > MAX_FITS:
        raise Kpnn2Error(f"`folds` times `repeats` is past the limit of {MAX_FITS:,}. Lower them.")
    if outcome.classes is not None and (
        rare := [outcome.classes[code] for code in np.flatnonzero(np.bincount(pairs[1]) < 2)]
    ):
        raise Kpnn2Error(
            f"Class {preview(rare)} has just one of the {units}, so it cannot be both learned and "
            "tested. Drop its samples, or merge it with another class.",
            rare,
        )
    return int(folds)


def _run(jobs: list[Any], n_jobs: int | None, progress: bool) -> list[Fit]:
    from joblib import Parallel
    from joblib.parallel import get_active_backend

    if n_jobs is not None and (not is_integer(n_jobs) or n_jobs == 0):
        raise Kpnn2Error(f"`n_jobs` must be a number of processes or -1, not {brief(n_jobs)}.")
    streams = get_active_backend()[0].supports_return_generator
    parallel = Parallel(n_jobs, return_as="generator" if streams else "list")
    hidden = not require(progress, bool, "progress")
    return list(tqdm(parallel(jobs), "Ranking", len(jobs), unit="model", disable=hidden))


def _node_coordinates(spec: Spec, samples: Samples) -> dict[str, Any]:
    nodes = np.array(computed_nodes(spec), dtype=object)
    varying = np.flatnonzero(samples.inputs.scaling(samples.order)[1].numpy())
    if len(varying) == 0:
        raise Kpnn2Error("None of the prior's inputs varies between samples. Check the data.")
    reached = upstream_inputs(spec)[spec.registry.positions(nodes)][:, varying]
    first = first_alike(reached)
    return {
        "node": nodes,
        "label": ("node", spec.labels.loc[nodes].to_numpy(dtype=object)),
        "n_inputs": ("node", np.diff(reached.indptr).astype(np.int64)),
        "indistinguishable": ("node", nodes[first]),
        "n_indistinguishable": ("node", np.bincount(first)[first] - 1),
    }


def _node_variables(fits: list[list[Fit]], sizes: Indices, top: int) -> dict[str, Any]:
    from scipy.stats import false_discovery_control

    correlation, z, reliance = (
        np.mean([[getattr(fit, field) for fit in repeat] for repeat in fits], axis=1)
        for field in ("correlation", "z", "reliance")
    )
    # A node's ancestors see all that it sees. Of two that predict alike, prefer the specific one.
    score = correlation * np.maximum(sizes, 1) ** -_PARSIMONY
    # The fits share their samples, so their mean counts as one test, not as many.
    p = _p_value(z.mean(axis=0))
    # Over the whole table alone, targets with many discoveries would lend some to those with none.
    overall = false_discovery_control(p.ravel()).reshape(p.shape)
    q = np.maximum(overall, false_discovery_control(p, axis=1))
    leading = (score >= np.sort(score, axis=2)[:, :, [-top]]) & (score > 0)
    dims = "target", "node"
    return {
        "score": (dims, score.mean(axis=0)),
        "p": (dims, p),
        "q": (dims, q),
        "reliance": (dims, reliance.mean(axis=0)),
        "stability": (dims, leading.mean(axis=0)),
        "correlation": (dims, correlation.mean(axis=0)),
        "repeat_score": (("repeat", *dims), score),
    }


def _p_value(z: Floats) -> Floats:
    from scipy.special import ndtr

    return ndtr(-z).clip(min=np.finfo(np.float64).tiny)


def _performance(
    by_model: dict[str, list[list[Fit]]], samples: Samples, splits: list[list[Indices]]
) -> xr.DataArray:
    def measured(fits: list[Fit], split: list[Indices]) -> dict[str, float]:
        return metrics(samples.outcome, split, [fit.estimates for fit in fits])

    found = [list(map(measured, repeats, splits)) for repeats in by_model.values()]
    return xr.DataArray(
        [[list(repeat.values()) for repeat in repeats] for repeats in found],
        {"model": list(by_model), "metric": list(found[0][0])},
        ("model", "repeat", "metric"),
    )

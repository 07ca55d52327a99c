"""Folding labelled attributions into one score per node.

Every method takes magnitudes per unit and per seed before it combines them. A tanh unit's sign is
arbitrary, so no score may depend on it.
"""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from kpnn2_pyg.arguments import check_choice, is_ordered, require
from kpnn2_pyg.data.tables import in_sample_order
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, preview
from kpnn2_pyg.version import __version__

_METHODS = {
    "mean_abs": "Mean absolute value over observations, summed over units.",
    "rms": "Root mean square over observations of the node's Euclidean length.",
    "class_difference": "Absolute difference between a class's mean and that of the rest, summed "
    "over units.",
}


def list_aggregation_methods() -> pd.DataFrame:
    """The methods of `aggregate_node_attributions`.

    Returns
    -------
    DataFrame
        A row per method, with its ``name``, ``status`` and ``description``.

    Examples
    --------
    >>> kp.list_aggregation_methods().name.tolist()
    ['mean_abs', 'rms', 'class_difference']
    """
    rows = zip(_METHODS, ["recommended", "supported", "supported"], _METHODS.values(), strict=True)
    return pd.DataFrame(rows, columns=["name", "status", "description"]).assign(
        references="", added_in="0.1.0", deprecated_in=None, removed_in=None, replacement=None
    )


def aggregate_node_attributions(
    attributions: xr.DataArray,
    labels: pd.Series | xr.DataArray | ArrayLike | None = None,
    *,
    method: str = "mean_abs",
    **method_kwargs: object,
) -> xr.Dataset:
    """One non-negative score per node, over units, observations, classes and seeds.

    Parameters
    ----------
    attributions
        With dim ``node``, and any of ``observation``, ``class`` and ``seed``. Other dims are kept.
    labels
        A class per observation: a Series, matched by name, or an array, by position. If there is
        a ``class`` dim too, each class is scored on its own attributions.
    method
        One of `list_aggregation_methods`.
    method_kwargs
        Options of the method. None of the methods has any, so they are refused.

    Returns
    -------
    Dataset
        ``score``, in which classes count equally, and its ``rank`` (1 is highest). With classes,
        ``class_score``. With several seeds, ``score_sd``, ``best_rank`` and ``worst_rank``.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H"], "target": ["H", "H", "Y"]})
    >>> scores = torch.tensor([[1.0, -2.0], [3.0, 4.0]])
    >>> named = kp.map_node_attributions(scores, kp.parse_layered(edges), axis="inputs")
    >>> kp.aggregate_node_attributions(named).score.values.tolist()
    [2.0, 3.0]
    """
    if "node" not in require(attributions, xr.DataArray, "attributions").indexes:
        raise Kpnn2Error("`attributions` needs a labelled 'node' dim: see map_node_attributions.")
    check_choice(method, "method", *_METHODS)
    if method_kwargs:
        raise Kpnn2Error(f"Method '{method}' takes no option {preview(list(method_kwargs))}.")
    if 0 in attributions.shape:
        raise Kpnn2Error(f"`attributions` is empty: its sizes are {dict(attributions.sizes)}.")
    if "observation" not in attributions.dims:
        attributions = attributions.drop_vars("observation", errors="ignore")
        attributions = attributions.expand_dims("observation")
    by_class = _node_scores(attributions, labels, method)

    results = {"score": by_class}
    if "class" in by_class.dims:
        results = {"score": by_class.mean("class", skipna=False), "class_score": by_class}
    if "seed" in (by_seed := results["score"]).dims:
        results = {name: value.mean("seed", skipna=False) for name, value in results.items()}
        if by_seed.sizes["seed"] > 1:
            ranks = _rank(by_seed)
            results["score_sd"] = by_seed.std("seed", ddof=1, skipna=False)
            results["best_rank"] = ranks.min("seed", skipna=False)
            results["worst_rank"] = ranks.max("seed", skipna=False)
    score = results.pop("score")
    attrs = {"method": method, "method_params": "{}", "kpnn2_version": __version__}
    return xr.Dataset({"score": score, "rank": _rank(score), **results}, attrs=attrs)


def _node_scores(attributions: xr.DataArray, labels: object, method: str) -> xr.DataArray:
    """Fold observations and units."""
    attributions = attributions.transpose("observation", ..., "node")
    codes, names = pd.factorize(attributions["node"].values)
    numbers = attributions["unit"].values if "unit" in attributions.coords else 0 * codes
    if twice := names[codes[pd.MultiIndex.from_arrays([codes, numbers]).duplicated()]].tolist():
        raise AlignmentError(
            f"The node axis repeats {preview(twice)}, which would count twice. Keep each unit "
            "once; the units of a wide node need a 'unit' coordinate.",
            twice,
        )
    order = np.argsort(codes, kind="stable")
    starts = np.flatnonzero(np.diff(codes[order], prepend=-1))

    def fold(part: xr.DataArray, members: np.ndarray) -> xr.DataArray:
        sums = np.add.reduceat(_per_unit(part.values, members, method)[..., order], starts, axis=-1)
        scores = np.sqrt(sums) if method == "rms" else sums
        template = part.isel(observation=0, drop=True).drop_vars(["node", "unit"], errors="ignore")
        return template.isel(node=order[starts]).copy(data=scores).assign_coords(node=names)

    if labels is None:
        return fold(attributions, np.ones(attributions.sizes["observation"], dtype=bool))
    membership, classes = pd.factorize(_aligned(labels, attributions), sort=True)
    if "class" in attributions.dims:
        known = attributions.get_index("class")
        places = {name: place for place, name in enumerate(known)}
        if unknown := [name for name in classes.tolist() if name not in places]:
            raise AlignmentError(
                f"`labels` holds {preview(unknown)}, but the 'class' dim has "
                f"{preview(known.tolist())}. Name it with coords={{'class': ...}}.",
                unknown,
            )
        parts = [attributions.isel({"class": places[name]}, drop=True) for name in classes]
    else:
        parts = [attributions.drop_vars("class", errors="ignore")] * len(classes)
    scores = [fold(part, membership == code) for code, part in enumerate(parts)]
    return xr.concat(scores, "class").assign_coords({"class": np.asarray(classes)})


def _per_unit(values: np.ndarray, members: np.ndarray, method: str) -> np.ndarray:
    """Fold ``values`` ``[observation, ...]`` for the ``members`` of one class."""
    if method == "mean_abs":
        return np.abs(values[members]).mean(axis=0, dtype=np.float64)
    if method == "rms":
        return np.square(values[members], dtype=np.float64).mean(axis=0)
    if members.all():
        raise Kpnn2Error("'class_difference' compares classes: give `labels` with at least two.")
    own, rest = (values[rows].mean(axis=0, dtype=np.float64) for rows in (members, ~members))
    return np.abs(own - rest)


def _aligned(labels: Any, attributions: xr.DataArray) -> pd.Series:
    observations = attributions.get_index("observation")
    if isinstance(labels, xr.DataArray) and labels.indexes and labels.ndim == 1:
        labels = labels.to_series()
    if isinstance(labels, pd.Series):
        fix = (
            "Name the observations with coords={'observation': ...}, or pass labels.to_numpy() to "
            "match by position."
        )
        counted = observations.equals(pd.RangeIndex(len(observations)))
        if counted and not labels.index.equals(observations):
            raise AlignmentError(
                f"The observations are only numbered, and `labels` has another index. {fix}"
            )
        labels = in_sample_order(labels, observations, "`labels`", fix)
    elif is_ordered(labels):
        labels = pd.Series(labels.tolist() if hasattr(labels, "tolist") else list(labels))
    if not isinstance(labels, pd.Series) or len(labels) != len(observations):
        raise AlignmentError(
            f"`labels` must hold one class for each of {len(observations):,} rows."
        )
    if blank := observations[labels.isna().to_numpy()].tolist():
        raise AlignmentError(f"`labels` is blank for {preview(blank)}. Drop those first.", blank)
    return labels


def _rank(score: xr.DataArray) -> xr.DataArray:
    rows = pd.DataFrame(score.values.reshape(-1, score.sizes["node"]))
    ranks = rows.rank(axis=1, method="min", ascending=False).to_numpy()
    return score.copy(data=ranks.reshape(score.shape))

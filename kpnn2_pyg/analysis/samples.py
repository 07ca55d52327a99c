"""A table with its outcome, groups and covariates, joined by sample name."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.analysis.assays import side_by_side, with_assays
from kpnn2_pyg.analysis.extremes import tame_inputs, tamed_outcome
from kpnn2_pyg.analysis.inputs import MISSING, Floats, Inputs
from kpnn2_pyg.analysis.outcome import Outcome, as_outcome
from kpnn2_pyg.analysis.survival import FollowUp, Survival
from kpnn2_pyg.data.dataset import PriorDataset
from kpnn2_pyg.data.sample_labels import encode_labels, locate_labels
from kpnn2_pyg.data.tables import Table, as_tables
from kpnn2_pyg.errors import Kpnn2Error, Option, Spelling, advice, brief, options_spelled, preview
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices

MAX_COVARIATE_COLUMNS = 1000

_TABLE_OPTIONS = {"layer": None, "use_raw": False, "sample_dim": None, "feature_dim": None}
# Samples with fewer distinct values, such as mutation calls, can be equal by chance.
_TELLING_VALUES = 6
_MOST_NUMBERED_BATCHES = 20


@dataclass(frozen=True)
class Samples:
    """``order`` sorts the rows by name, so that their order in the table changes nothing.

    ``covariates`` holds each one's ``[samples, columns]``; ``extreme`` names the clipped samples.
    With several ``assays``, ``spec`` has an input for each, and this gives the assay of each input.
    """

    spec: Spec
    inputs: Inputs
    outcome: Outcome
    groups: Indices
    order: Indices
    covariates: dict[str, Floats]
    extreme: tuple[str, ...]
    strata: pd.Series | None
    assays: dict[str, str]

    def __sizeof__(self) -> int:
        """Dask sends a large argument to each worker once, not with every task."""
        return self.inputs.nbytes


def checked_tables(spec: Spec, data: Any, options: dict[str, Any]) -> dict[str, Table]:
    if unknown := [name for name in options if name not in _TABLE_OPTIONS]:
        raise Kpnn2Error(
            f"There is no argument {preview(unknown)}. Those for the table are "
            f"{preview(list(_TABLE_OPTIONS))}."
        )
    settings: Any = _TABLE_OPTIONS | options
    return as_tables(data, spec.registry, **settings)


def as_inputs(spec: Spec, data: Any, options: dict[str, Any]) -> Inputs:
    tables = checked_tables(spec, data, options)
    table = side_by_side(tables) if len(tables) > 1 else next(iter(tables.values()))
    return Inputs(PriorDataset(spec, table, fill=MISSING))


def as_samples(
    spec: Spec,
    data: Any,
    y: Any,
    options: dict[str, Any],
    *,
    task: str | None = None,
    reference: Any = None,
    groups: Any = None,
    covariates: Any = None,
    within: Any = None,
) -> Samples:
    """Join everything by name. Without ``groups``, each sample is its own."""
    if y is None:
        raise Kpnn2Error("`y` is None. Give each sample's class or value, as a Series.")
    by_assay = checked_tables(spec, data, options)
    assays: dict[str, str] = {}
    tables = list(by_assay.values())
    if len(tables) > 1:
        (spec, assays), tables = with_assays(spec, by_assay), [side_by_side(by_assay)]
    inputs = as_inputs(spec, tables[0], {})
    order = np.argsort(np.array(inputs.samples), kind="stable")
    if isinstance(y, Survival):
        if (task, reference) != (None, None):
            raise Kpnn2Error(advice("`task` and `reference` do not apply to survival. Omit them."))
        outcome = Outcome.of_survival(follow_up(y, tables))
    else:
        outcome = as_outcome(_column(y, tables), task, reference)
    with options_spelled(_in_place_of_y("within", "The cell type")):
        strata = None if within is None else _column(within, tables)
    members = np.argsort(order)
    if groups is not None:
        with options_spelled(_in_place_of_y("groups", "The group")):
            members = pd.factorize(_column(groups, tables).iloc[order])[0][members]
    members = _with_copies_joined(members, inputs)
    with options_spelled(_in_place_of_y("covariates", "A covariate")):
        columns = {
            name: _covariate_columns(_column(_dates_as_days(values), tables), name, members)
            for name, values in _each_covariate(covariates, tables).items()
        }
    extreme = tame_inputs(inputs, order, None if outcome.classes is None else outcome.values)
    if outcome.task == "continuous":
        values, odd = tamed_outcome(outcome.values, inputs.samples)
        outcome, extreme = replace(outcome, values=values), extreme + odd
    extreme = sorted(set(extreme))
    return Samples(spec, inputs, outcome, members, order, columns, tuple(extreme), strata, assays)


def follow_up(survival: Survival, tables: list[Table]) -> FollowUp:
    columns = []
    for name in ("time", "event"):
        with options_spelled(_in_place_of_y(name, f"The {name}")):
            columns.append(_column(getattr(survival, name), tables))
    return FollowUp.checked(*columns)


def _in_place_of_y(argument: str, one: str) -> Spelling:
    """For the errors about an argument that is joined as `y` is."""
    spellings: dict[str, str | Option] = {
        "`y`": Option(argument, "", f"`{argument}`"),
        "y.to_numpy()": f"{argument}.to_numpy()",
        "The label": one,
    }
    return lambda option: spellings.get(option.text, option)


def _column(given: Any, tables: list[Table]) -> pd.Series:
    """A value per sample: numbers at their full precision, and anything else as categories."""
    codes, classes = encode_labels(given, tables, None)
    found, rows = locate_labels(given, tables)
    if isinstance(found, pd.DataFrame):
        if found.shape[1] > 1:
            raise Kpnn2Error(advice("`y` has {} columns. Give one at a time.", found.shape[1]))
        found = found.iloc[:, 0]
    name = given if isinstance(given, str) else found.name
    if codes is None or classes is None:
        return found.iloc[rows].infer_objects().rename(name)
    return pd.Series(pd.Categorical.from_codes(np.ravel(codes), list(classes)), name=name)


def _each_covariate(given: Any, tables: list[Table]) -> dict[str, Any]:
    if isinstance(given, np.ndarray) and given.ndim == 2:
        given = {f"covariate {number + 1}": column for number, column in enumerate(given.T)}
    if isinstance(given, pd.DataFrame | Mapping):
        if len(set(map(str, given))) < len(list(given)):
            raise Kpnn2Error(
                advice("`covariates` has two columns of one name. Rename or drop one.")
            )
        return {str(name): values for name, values in given.items()}
    if isinstance(given, list | tuple):
        are_names = all(isinstance(name, str) for name in given)
        is_known = are_names and all(name in tables[0].annotations for name in given)
        if is_known or (are_names and len(given) != len(tables[0].samples)):
            return {name: name for name in given}
    name = given if isinstance(given, str) else getattr(given, "name", None)
    return {} if given is None else {"covariate" if name is None else str(name): given}


def _dates_as_days(values: Any) -> Any:
    if isinstance(values, pd.Series) and values.dtype.kind == "M":
        return (values - values.min()) / pd.Timedelta(days=1)
    return values


def _covariate_columns(values: pd.Series, name: str, groups: Indices) -> Floats:
    """One column for a quantity, or one per category. Few repeated whole numbers are categories."""
    codes, levels = pd.factorize(values, sort=True)
    if not isinstance(values.dtype, pd.CategoricalDtype):
        numbers = values.to_numpy(np.float64)
        occurrences = len(np.unique(groups * len(levels) + codes))
        if len(levels) > min(_MOST_NUMBERED_BATCHES, occurrences / 2) or (numbers % 1).any():
            return numbers[:, None]
    if len(levels) > MAX_COVARIATE_COLUMNS:
        raise Kpnn2Error(
            f"The covariate {brief(name)} has {len(levels):,} categories; the limit is "
            f"{MAX_COVARIATE_COLUMNS:,}. Convert a quantity with pd.to_numeric, and pass donors "
            + advice("as `groups`.")
        )
    return np.eye(len(levels))[codes, 1:]


def _with_copies_joined(groups: Indices, inputs: Inputs) -> Indices:
    """Copies of a sample share a group, or a model would be tested on what it has learned."""
    from scipy.sparse import coo_array, csgraph

    first: dict[bytes, int] = {}
    pairs = []
    for rows in inputs.parts(np.arange(len(inputs))):
        for row, values in zip(rows, inputs[rows].numpy(), strict=True):
            known = first.setdefault(hashlib.sha1(values.tobytes()).digest(), row)
            if known != row and len(np.unique(values)) >= _TELLING_VALUES:
                pairs.append((groups[known], groups[row]))
    if not pairs:
        return groups
    links = coo_array((np.ones(len(pairs)), tuple(np.transpose(pairs))), (groups.max() + 1,) * 2)
    return csgraph.connected_components(links, directed=False)[1][groups].astype(np.int64)

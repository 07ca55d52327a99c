"""A table, its outcome and its groups, as the arrays that training reads."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from kpnn2_pyg.arguments import repeated
from kpnn2_pyg.data.dataset import PriorDataset
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, brief, preview
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices

TASKS = ("classification", "regression")
MAX_CLASSES = 200

# PriorDataset hands out finite values only, so this one stands for those that are missing.
_MISSING = float(np.finfo(np.float32).min)
_VALUES_PER_READ = 2**22
_DENSE_VALUES = 2**25
_ROWS_IN_CACHE = 64
# Samples with fewer distinct values, such as mutation calls, can be equal by chance.
_TELLING_VALUES = 6


class Inputs:
    """``[samples, inputs]`` in the order of ``spec.input_nodes``, with NaN where missing.

    A large table of mostly zeros is held as a sparse matrix.
    """

    def __init__(self, dataset: PriorDataset) -> None:
        if len(dataset.channels) > 1:
            raise Kpnn2Error(
                f"The data have channels {preview(dataset.channels)}, but this model reads one "
                "value per input. Choose a channel, or give each its own input nodes in the prior."
            )
        if absent := dataset.missing[dataset.channels[0]]:
            raise AlignmentError(
                f"The data lack {len(absent):,} of the prior's inputs: {preview(absent)}. Cut the "
                "prior with prune(edges, inputs=names) before training. For a trained model, add "
                "them as columns of NaN, which it reads as their training mean.",
                absent,
            )
        if len(dataset) == 0:
            raise Kpnn2Error("The data have no samples. Give at least one row.")
        from scipy import sparse

        self.samples = dataset.samples
        self._step = max(1, _VALUES_PER_READ // dataset.registry.num_nodes)
        columns = dataset.registry.inputs
        packed = len(dataset) * len(columns) > _DENSE_VALUES
        blocks: list[Any] = []
        for rows in self.parts(np.arange(len(dataset))):
            block = dataset.read(rows).x.numpy()[:, :, 0].take(columns, axis=1)
            block[block == _MISSING] = np.nan
            if not blocks and np.count_nonzero(block) > block.size / 3:
                packed = False
            blocks.append(sparse.csr_array(block) if packed else block)
        self._matrix = sparse.vstack(blocks, format="csr") if packed else np.concatenate(blocks)
        self.nbytes = self._matrix.size * (8 if packed else 4)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, rows: Indices) -> Tensor:
        block = self._matrix[rows]
        return torch.from_numpy(block if isinstance(block, np.ndarray) else block.toarray())

    def parts(self, rows: Indices) -> Iterator[Indices]:
        """``rows``, in runs that are small enough to read at once."""
        return (rows[first : first + self._step] for first in range(0, len(rows), self._step))

    def scaling(self, rows: Indices) -> tuple[Tensor, Tensor]:
        """Each input's mean over its known values, and 1 / sd, or 0 if it does not vary."""
        count, mean, squares = torch.from_numpy(np.zeros((3, self._matrix.shape[1])))
        for first in range(0, len(rows), _ROWS_IN_CACHE):
            block = self[rows[first : first + _ROWS_IN_CACHE]].double()
            known = torch.nansum(block * 0 + 1, dim=0)
            own = block.nansum(dim=0) / known.clamp(min=1)
            count += known
            shift, share = own - mean, known / count.clamp(min=1)
            squares += block.sub_(own).square_().nansum(dim=0) + shift**2 * (count - known) * share
            mean += shift * share
        return mean.float(), torch.where(squares > 0, (count / squares).sqrt(), 0).float()


@dataclass(frozen=True)
class Outcome:
    """Codes into ``classes``, or numbers if there are no classes."""

    values: NDArray[Any]
    classes: tuple[str, ...] | None
    name: str

    @property
    def targets(self) -> tuple[str, ...]:
        """What each column of the model's output stands for. Two classes need one column."""
        if self.classes is None:
            return (self.name,)
        return self.classes[1:] if len(self.classes) == 2 else self.classes

    def columns(self) -> NDArray[np.float64]:
        """``[samples, targets]``: 1 for members of a class, or the number itself."""
        if self.classes is None:
            return self.values[:, None].astype(np.float64)
        return np.eye(len(self.classes))[:, -len(self.targets) :][self.values]


@dataclass(frozen=True)
class Samples:
    """``order`` sorts the rows by name, so that their order in the table changes nothing."""

    inputs: Inputs
    outcome: Outcome
    groups: Indices
    order: Indices

    def __sizeof__(self) -> int:
        """Dask sends a large argument to each worker once, not with every task."""
        return self.inputs.nbytes


def as_inputs(spec: Spec, data: Any, options: dict[str, Any]) -> Inputs:
    return Inputs(_dataset(spec, data, None, options))


def as_samples(
    spec: Spec, data: Any, y: Any, groups: Any, task: str | None, options: dict[str, Any]
) -> Samples:
    """Join everything by name. Without ``groups``, each sample is its own."""
    if task is not None and task not in TASKS:
        raise Kpnn2Error(f"`task` must be one of {preview(TASKS)}, not {brief(task)}.")
    if y is None:
        raise Kpnn2Error("`y` is None. Give each sample's class or value, as a Series.")
    dataset = _dataset(spec, data, y, options)
    inputs = Inputs(dataset)
    order = np.argsort(np.array(inputs.samples), kind="stable")
    outcome = _outcome(dataset, data, y, task)
    members = np.argsort(order)
    if groups is not None:
        try:
            found = _one_column(_dataset(spec, data, groups, options))
        except Kpnn2Error as error:
            message = str(error).replace("`y`", "`groups`").replace("The label", "The group")
            raise type(error)(message.replace(" y.", " groups."), error.offenders) from None
        members = pd.factorize(found[order])[0][members]
    return Samples(inputs, outcome, _with_copies_joined(members, inputs), order)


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


def _dataset(spec: Spec, data: Any, y: Any, options: dict[str, Any]) -> PriorDataset:
    known = ("layer", "use_raw", "sample_dim", "feature_dim")
    if unknown := [name for name in options if name not in known]:
        raise Kpnn2Error(
            f"There is no argument {preview(unknown)}. Those for the table are {preview(known)}."
        )
    return PriorDataset(spec, data, y, fill=_MISSING, **options)


def _one_column(dataset: PriorDataset) -> NDArray[Any]:
    values = np.asarray(dataset.y)
    if values.size != len(values):
        raise Kpnn2Error(f"`y` has {values.shape[1]} columns. Give one at a time.")
    return values.ravel()


def _outcome(dataset: PriorDataset, data: Any, y: Any, task: str | None) -> Outcome:
    values = _one_column(dataset)
    if isinstance(y, str):
        table = next(iter(data.values())) if isinstance(data, Mapping) else data
        table = table[0] if isinstance(table, list | tuple) else table
        y = table.coords[y] if isinstance(table, xr.DataArray) else table.obs[y]
    elif isinstance(y, pd.DataFrame):
        y = y.iloc[:, 0]
    name = "y" if getattr(y, "name", None) is None else str(y.name)
    levels, codes = np.unique(values, return_inverse=True)
    whole = bool((levels == levels.round()).all())
    if dataset.classes is not None:
        classes = [str(dataset.classes[level]) for level in levels]
    elif pd.api.types.infer_dtype(np.ravel(np.asarray(y))) == "boolean":
        classes = [str(bool(level)) for level in levels]
    else:
        classes = [str(int(level) if whole else level) for level in levels[: MAX_CLASSES + 1]]
    if alike := repeated(name.strip().casefold() for name in classes):
        raise Kpnn2Error(
            f"`y` spells the class {preview(alike)} in several ways, which differ only in spaces "
            "or letter case. Spell each class in one way.",
            alike,
        )
    if len(levels) < 2:
        raise Kpnn2Error(f"`y` is {brief(classes[0])} for every sample. It has to vary.")
    if dataset.classes is not None and task == "regression":
        raise Kpnn2Error(
            f"`y` holds categories ({preview(classes)}), but task='regression' needs numbers. "
            "Convert it with pd.to_numeric, or leave out `task`."
        )
    if task is None and dataset.classes is None and len(levels) > 2:
        if whole:
            raise Kpnn2Error(
                f"`y` holds {len(levels):,} different whole numbers, which could be classes or "
                "quantities. Say which: task='classification' or task='regression'."
            )
        task = "regression"
    if task == "regression":
        return Outcome(values.astype(np.float64), None, name)
    if len(levels) > MAX_CLASSES:
        raise Kpnn2Error(
            f"`y` has {len(levels):,} classes; the limit is {MAX_CLASSES}. Merge them or, if they "
            "are quantities, convert them with pd.to_numeric and pass task='regression'."
        )
    return Outcome(codes, tuple(classes), name)

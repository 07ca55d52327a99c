"""Samples as graphs of one prior."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import Data, Dataset

from kpnn2_pyg.arguments import name_list
from kpnn2_pyg.data.channels import align_channels
from kpnn2_pyg.data.sample_labels import encode_labels
from kpnn2_pyg.data.shared_tensors import SharedTensors
from kpnn2_pyg.data.tables import as_tables
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, brief
from kpnn2_pyg.io.labels.joining import join_samples
from kpnn2_pyg.kernels.cpu.pool import huge_bytes
from kpnn2_pyg.prior.spec import Spec, registry_of
from kpnn2_pyg.registry import Indices, NameRegistry


class SampleBlock(NamedTuple):
    """What differs between samples. ``x`` is ``[samples, nodes, channels]``.

    ``channels`` names its last axis, if there are several.
    """

    x: Tensor
    y: Tensor | None
    sample_id: list[str]
    channels: tuple[str, ...] | None


class PriorDataset(Dataset):
    """A table's samples as PyG graphs of a prior, matched to it by name.

    An item is a ``Data`` with ``x`` ``[nodes, channels]`` (zero but for the inputs),
    ``edge_index``, ``n_id``, ``registry``, ``sample_id``, ``y`` if labelled, and ``channels`` if
    there are several. A list of sample names selects those samples.

    Parameters
    ----------
    spec
        The parsed prior, or its registry.
    table
        A DataFrame (samples in rows), AnnData or DataArray. For several channels, a DataArray
        with three axes, or a dict or list of tables, which are joined by sample name.
    y
        A Series or DataFrame (joined by sample name), the name of an ``obs`` column or sample
        coordinate, or an array (by position). Text and categories become codes into ``classes``.
    classes
        The label of each code. Give a test set the training set's ``classes``.
    fill
        The value for absent inputs, NaN and infinity, which otherwise raise.
    layer, use_raw
        The matrix of an AnnData to read instead of ``X``.
    sample_dim, feature_dim
        The axes of a DataArray, where its names do not tell.
    graphs
        Further graphs from `align_edges`. ``{"ppi": ...}`` gives items ``ppi_index`` and, for a
        pair, ``ppi_weight``.
    transform
        As in PyG: a function that changes each item when it is read. It must not move nodes.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
    >>> dataset = kp.PriorDataset(spec, pd.DataFrame({"b": [2.0], "a": [1.0]}), ["ill"])
    >>> dataset[0].x.tolist(), dataset[0].y, dataset.classes
    ([[1.0], [2.0], [0.0]], tensor([0]), ('ill',))
    """

    def __init__(
        self,
        spec: Spec | NameRegistry,
        table: Any,
        y: Any = None,
        *,
        classes: Iterable[object] | None = None,
        fill: float | None = None,
        layer: str | None = None,
        use_raw: bool = False,
        sample_dim: str | None = None,
        feature_dim: str | None = None,
        graphs: Mapping[str, object] | None = None,
        transform: Callable[[Data], Data] | None = None,
    ) -> None:
        super().__init__(transform=transform)
        if transform is not None and not callable(transform):
            raise Kpnn2Error("`transform` must be callable. Chain several with PyG's Compose.")
        if fill is not None and (
            isinstance(fill, bool)
            or not isinstance(fill, Real)
            or not abs(float(fill)) <= torch.finfo(torch.float32).max
        ):
            raise Kpnn2Error(f"`fill` must be a finite number such as 0.0, not {brief(fill)}.")
        registry = registry_of(spec)
        tables = as_tables(
            table,
            registry,
            layer=layer,
            use_raw=use_raw,
            sample_dim=sample_dim,
            feature_dim=feature_dim,
        )
        self._channels = align_channels(tables, registry, fill)
        self._samples = next(iter(tables.values())).samples
        self._labels, self.classes = encode_labels(y, list(tables.values()), classes)
        self.shared = SharedTensors(registry, graphs)
        self._inputs_lead = np.array_equal(registry.inputs, np.arange(len(registry.inputs)))

    @property
    def registry(self) -> NameRegistry:
        return self.shared.registry

    @property
    def samples(self) -> tuple[str, ...]:
        """The name of each item."""
        return tuple(self._samples[row] for row in self.indices())

    @property
    def channels(self) -> tuple[str, ...]:
        """The name of each column of ``x``."""
        return tuple(self._channels)

    @property
    def missing(self) -> dict[str, tuple[str, ...]]:
        """Per channel, the inputs that its table lacks and that hold ``fill``."""
        return {name: channel.missing for name, channel in self._channels.items()}

    @property
    def y(self) -> Tensor | None:
        """A copy of all items' labels, before any transform."""
        rows = np.array(self.indices(), dtype=np.int64)
        return None if self._labels is None else torch.from_numpy(self._labels[rows])

    @property
    def num_classes(self) -> int:
        """As in PyG, but before any transform, and the same for every subset."""
        labels = self._labels
        if self.classes is not None:
            return len(self.classes)
        if labels is None or len(labels) == 0:
            return 0
        if labels.size > len(labels):
            return labels.shape[1]
        return len(np.unique(labels)) if labels.dtype.kind == "f" else int(labels.max()) + 1

    def len(self) -> int:
        return len(self._samples)

    def get(self, idx: int) -> Data:
        return self.split(self.read(np.array([idx], dtype=np.int64)))[0]

    def index_select(self, idx: Any) -> "PriorDataset":
        """As in PyG, and by sample name. A list of booleans is a mask, and must be complete."""
        # Numbers from pandas could be names or positions, so PyG is left to refuse them.
        from_pandas = isinstance(idx, pd.Series | pd.Index | pd.api.extensions.ExtensionArray)
        if isinstance(idx, list | tuple | np.ndarray | Tensor) or (
            from_pandas and np.asarray(idx).dtype.kind in "bO"
        ):
            chosen = idx.numpy(force=True) if isinstance(idx, Tensor) else np.asarray(idx)
            if chosen.size and all(isinstance(name, str) for name in chosen.flat):
                names, copies = np.unique(chosen.astype(object), return_inverse=True)
                fix = "Choose from dataset.samples."
                rows = join_samples(names.tolist(), list(self.samples), "the dataset", fix)
                chosen = rows[copies]
            elif chosen.dtype == bool:
                if isinstance(idx, pd.Series):
                    fix = "Index the mask by sample name, or pass mask.to_numpy()."
                    masked = name_list(idx.index, "mask.index")
                    chosen = chosen[join_samples(list(self.samples), masked, "the mask", fix)]
                if chosen.size != len(self):
                    raise AlignmentError(
                        f"The mask has {chosen.size:,} entries for {len(self):,} samples. Give it "
                        "one for each of dataset.samples."
                    )
                chosen = np.flatnonzero(chosen)
            idx = chosen.ravel().tolist()
        return super().index_select(idx)

    def __getitems__(self, indices: Iterable[int]) -> Sequence[Data]:
        if (type(self).get, type(self).__getitem__) != (PriorDataset.get, Dataset.__getitem__):
            return [self[index] for index in indices]
        rows = self.indices()
        return LazyItems(self, np.array([rows[index] for index in indices], dtype=np.int64))

    def read(self, rows: Indices) -> SampleBlock:
        """These rows of the whole table, as `get` counts them."""
        inputs = self.registry.inputs
        shape = len(rows), self.registry.num_nodes, len(self._channels)
        x = huge_bytes(4 * math.prod(shape)).view(torch.float32).view(shape)
        if self._inputs_lead:
            values = x[:, : len(inputs)]
            x[:, len(inputs) :] = 0
        else:
            values = x.new_empty(len(rows), len(inputs), shape[2])
        for number, channel in enumerate(self._channels.values()):
            channel.read(rows, values[:, :, number])
        if not self._inputs_lead:
            x.zero_().index_copy_(1, torch.from_numpy(inputs.copy()), values)
        y = None if self._labels is None else torch.from_numpy(self._labels[rows])
        names = [self._samples[row] for row in rows.tolist()]
        return SampleBlock(x, y, names, self.channels if shape[2] > 1 else None)

    def split(self, block: SampleBlock) -> list[Data]:
        """One item per sample. Each owns its tensors, so that a transform may change them."""
        return [
            Data(
                x=block.x[i].clone(),
                y=None if block.y is None else block.y[i : i + 1].clone(),
                registry=self.registry,
                sample_id=name,
                channels=block.channels and list(block.channels),
                **{key: tensor.clone() for key, tensor in self.shared.tensors.items()},
            )
            for i, name in enumerate(block.sample_id)
        ]


class LazyItems(Sequence[Data]):
    """The items that a loader asked for, made when first looked at.

    Our loader never looks, and reads the rows as one block. Any other sees a list of items.
    """

    def __init__(self, dataset: PriorDataset, rows: Indices) -> None:
        self.dataset, self.rows = dataset, rows
        self._items: list[Data] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether nothing can have changed the items."""
        return self._items is None and self.dataset.transform is None

    def items(self) -> list[Data]:
        if self._items is None:
            items = self.dataset.split(self.dataset.read(self.rows))
            transform = self.dataset.transform
            self._items = items if transform is None else list(map(transform, items))
        return self._items

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.items()[index]

    def __reduce__(self) -> tuple[object, ...]:
        return list, (self.items(),)

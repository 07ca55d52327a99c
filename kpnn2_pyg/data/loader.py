"""PyG's loader, without a copy of the graph for each sample or batch."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import Dataset, Subset
from torch_geometric import loader
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData
from torch_geometric.loader.dataloader import Collater

from kpnn2_pyg.data.dataset import LazyItems, PriorDataset, SampleBlock
from kpnn2_pyg.data.shared_tensors import SharedTensors
from kpnn2_pyg.errors import AlignmentError
from kpnn2_pyg.graph import check_graph
from kpnn2_pyg.pyg_private import assemble_batch, map_tensors

_MOVABLE = BaseData, torch.Tensor


class DataLoader(loader.DataLoader):
    """PyG's ``DataLoader``, with its arguments and its batches, for graphs of one prior.

    Batches of a `PriorDataset` share their ``edge_index``, ``n_id``, ``batch``, ``ptr`` and further
    graphs: clone those before changing them in place. Under a transform or ``follow_batch``, and
    for other datasets, PyG collates the items; mixed priors and moved nodes are refused.
    Different simplicial complexes may share a batch.

    Parameters
    ----------
    dataset
        A `PriorDataset`, a ``Subset`` of one, or other graphs that carry a registry.
    batch_size
        Samples per batch.
    shuffle
        Whether each epoch has a new order.
    follow_batch, exclude_keys
        As in PyG: attributes that get a batch vector of their own, and attributes to leave out.
    device
        Where to deliver batches. Unlike ``batch.to(device)``, it moves the graph only once.
    kwargs
        Further arguments of PyTorch's loader, such as ``num_workers``.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
    >>> dataset = kp.PriorDataset(spec, pd.DataFrame({"a": [1.0, 2.0], "b": 0.0}))
    >>> batch = next(iter(kp.DataLoader(dataset, batch_size=2)))
    >>> batch.x.shape, batch.sample_id
    (torch.Size([6, 1]), ['0', '1'])
    """

    def __init__(
        self,
        dataset: Dataset[Any] | Sequence[BaseData],
        batch_size: int = 1,
        shuffle: bool = False,
        follow_batch: list[str] | None = None,
        exclude_keys: list[str] | None = None,
        *,
        device: torch.device | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(dataset, batch_size, shuffle, follow_batch, exclude_keys, **kwargs)
        self.device = None if device is None else torch.device(device)
        self.collate_fn = _Collater(dataset, follow_batch, exclude_keys)

    def __iter__(self) -> Iterator[Any]:
        return _Batches(self, super().__iter__())

    def _finish(self, loaded: Any) -> Any:
        """Runs in the main process, so that workers never send the graph."""
        if not isinstance(loaded, SampleBlock):
            return loaded if self.device is None else map_tensors(_MOVABLE, self._move, loaded)
        shared = _shared_tensors(self.dataset)
        assert shared is not None
        return _assemble(loaded, shared, set(self.exclude_keys or ()), self.device)

    def _move(self, value: BaseData | torch.Tensor) -> BaseData | torch.Tensor:
        return value.to(self.device, non_blocking=self.pin_memory)


class _Collater(Collater):
    def __call__(self, batch: Any) -> Any:
        if (
            isinstance(batch, LazyItems)
            and batch.is_plain
            and not self.follow_batch
            and batch.dataset.shared is _shared_tensors(self.dataset)
        ):
            return batch.dataset.read(batch.rows)
        items = list(batch)
        # Item by item, as PyG drops a key that the first lacks, or that is excluded.
        found = {check_graph(item)[0] for item in items} if isinstance(items[0], BaseData) else ()
        if len(found) > 1 and any(registry.layout != "simplicial" for registry in found):
            raise AlignmentError("The batch mixes priors. Load samples of one prior only.")
        return super().__call__(items)


class _Batches(Iterator[Any]):
    def __init__(self, owner: DataLoader, loaded: Any) -> None:
        self.owner, self.loaded = owner, loaded

    def __len__(self) -> int:
        return len(self.loaded)

    def __next__(self) -> Any:
        return self.owner._finish(next(self.loaded))


def _shared_tensors(dataset: object) -> SharedTensors | None:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset.shared if isinstance(dataset, PriorDataset) else None


def _assemble(
    block: SampleBlock, shared: SharedTensors, excluded: set[str], device: torch.device | None
) -> Batch:
    size, nodes, _ = block.x.shape
    pinned = block.x.is_pinned()
    device = block.x.device if device is None else device
    pin_graph = pinned and device.type == "cpu"
    steps = torch.arange(size + 1, device="cpu")
    zeros, offsets = torch.zeros_like(steps[1:]), steps[:-1] * nodes

    # Per attribute: its value, each sample's length, and what was added to each sample's values.
    parts: dict[str, tuple[object, int, torch.Tensor | None]] = {
        "x": (block.x.flatten(0, 1).to(device, non_blocking=pinned), nodes, zeros),
        "registry": ([shared.registry] * size, 1, None),
        "sample_id": (list(block.sample_id), 1, None),
    }
    if block.channels is not None:
        parts["channels"] = [list(block.channels)] * size, 1, None
    if block.y is not None:
        parts["y"] = block.y.to(device, non_blocking=pinned), 1, zeros
    for key, single in shared.tensors.items():
        if key not in excluded:
            added = offsets if key.endswith("_index") else zeros
            parts[key] = shared.batched(key, size, device, pin_graph), single.shape[-1], added
    parts = {key: part for key, part in parts.items() if key not in excluded}
    attributes = {key: part[0] for key, part in parts.items()}
    attributes |= {key: shared.batched(key, size, device, pin_graph) for key in ("batch", "ptr")}
    slices = {key: steps * part[1] for key, part in parts.items()}
    return assemble_batch(attributes, slices, {key: part[2] for key, part in parts.items()}, size)

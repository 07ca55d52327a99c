"""kp.DataLoader yields the batches of PyG's loader, and builds the graph once."""

import pickle
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_matrix
from support import prior, small_spec
from torch.utils.data import ConcatDataset, Subset, WeightedRandomSampler, random_split
from torch_geometric import loader as pyg
from torch_geometric import transforms
from torch_geometric.data import Batch

import kpnn2_pyg as kp

SPEC = small_spec()
SHARED = ("edge_index", "n_id", "batch", "ptr", "ppi_index", "ppi_weight")


def make_dataset(spec=SPEC, y=tuple("ababcababca"), kind=kp.PriorDataset, more=(), **options):
    rng = np.random.default_rng(0)
    tables = [pd.DataFrame(rng.normal(size=(11, 2)), columns=["z", "a"]) for _ in range(2)]
    ppi = kp.align_edges(prior("a>z H>a", w=[0.5, 2]), spec, weight="w", undirected=True)
    return kind(spec, [*tables, *more], y, graphs={"ppi": ppi}, **options)


def assert_same(found, expected):
    assert type(found) is type(expected) and set(found.keys()) == set(expected.keys())
    for key, value in expected.to_dict().items():
        if torch.is_tensor(value):
            torch.testing.assert_close(found[key], value, rtol=0, atol=0)
        else:
            assert found[key] == value


def assert_like_stock(dataset, *arguments, **options):
    runs = []
    for kind in (kp.DataLoader, pyg.DataLoader):
        torch.manual_seed(1)
        loader = kind(dataset, *arguments, **options)
        runs.append([*loader, *loader])
        assert loader.dataset is dataset and len(runs[-1]) == 2 * len(iter(loader)) > 0
    for found, expected in zip(*runs, strict=True):
        assert_same(found, expected)
        for pair in zip(found.to_data_list(), expected.to_data_list(), strict=True):
            assert_same(*pair)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 4},
        {"batch_size": 50},
        {"batch_size": 4, "shuffle": True, "drop_last": True},
        {"batch_size": 4, "sampler": WeightedRandomSampler(range(11), 14)},
        {"batch_sampler": [[3], [0, 0, 10], torch.tensor([5, -1]), np.arange(7)]},
        {"batch_size": 4, "follow_batch": ["x", "ppi_index"]},
        {"batch_size": 4, "exclude_keys": ["edge_index", "y", "registry", "batch"]},
        {"batch_size": 4, "exclude_keys": ["n_id"], "follow_batch": ["x"]},
    ],
    ids=lambda options: "-".join(options),
)
def test_same_batches(options):
    assert_like_stock(make_dataset(), **options)


class Doubled(kp.PriorDataset):
    def get(self, idx):
        return super().get(idx).apply(lambda x: 2 * x, "x")


class Negated(Subset):
    def __getitems__(self, indices):
        items = super().__getitems__(indices)
        for item in items:
            item.x.neg_()
        return items


DATASETS = {
    "unlabelled": lambda: make_dataset(y=None),
    "targets": lambda: make_dataset(y=np.eye(11)[:, :3]),
    "adjacency": lambda: make_dataset(
        kp.parse_adjacency(prior("z>H a>H H>Y Y>H"), inputs=["z", "a"], outputs=["Y"])
    ),
    "subset": lambda: make_dataset().shuffle()[2:],
    "split": lambda: Subset(random_split(make_dataset()[1:], [7, 3])[0], [6, 0, 1, 3, 2]),
    "list": lambda: list(make_dataset()),
    "joined": lambda: ConcatDataset([make_dataset(), make_dataset()[:3]]),
    "transform": lambda: make_dataset(transform=transforms.AddSelfLoops()),
    "subclass": lambda: make_dataset(kind=Doubled),
    "changed subset": lambda: Negated(make_dataset(), range(9)),
}


@pytest.mark.parametrize("make", DATASETS.values(), ids=DATASETS)
def test_kinds_of_dataset(make):
    dataset = make()
    assert_like_stock(dataset, 4, True)
    if not isinstance(dataset, Negated):
        expected = Batch.from_data_list([dataset[i] for i in range(4)])
        assert_same(next(iter(kp.DataLoader(dataset, 4))), expected)


def test_generator():
    def order(seed):
        generator = torch.Generator().manual_seed(seed)
        return next(iter(kp.DataLoader(make_dataset(), 11, True, generator=generator))).sample_id

    assert order(0) == order(0) != order(1)


def test_batches_are_real():
    dataset = make_dataset()
    loader = kp.DataLoader(dataset, 4)
    assert isinstance(loader, pyg.DataLoader)
    for batch, first in zip(loader, (0, 4, 8), strict=True):
        assert isinstance(batch, Batch) and batch.validate()
        for other in (batch, batch.clone(), pickle.loads(pickle.dumps(batch)), batch.to("cpu")):
            assert other.num_graphs == min(4, 11 - first)
            assert_same(other[2], dataset[first + 2])
        assert kp.align_inputs(["z", "a"], batch).tolist() == [1, 0]


def test_the_graph_is_built_once():
    dataset = make_dataset()
    loader = kp.DataLoader(dataset, 4, shuffle=True)
    first, second, last = loader
    again = [*loader, *kp.DataLoader(random_split(dataset, [4, 7])[0], 4)]
    for key in SHARED:
        assert first[key] is second[key] is again[0][key] is again[3][key]
        assert last[key] is again[2][key] and last[key].data_ptr() == first[key].data_ptr()
    assert first.x.data_ptr() != second.x.data_ptr()
    assert len(pickle.dumps(dataset)) == len(pickle.dumps(make_dataset()))


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("key", [*SHARED, "x", "y"])
def test_changing_a_batch_leaves_later_ones_right(key, inference):
    dataset = make_dataset()
    loader, expected = kp.DataLoader(dataset, 4), list(pyg.DataLoader(dataset, 4))
    with torch.inference_mode(inference):
        for _ in range(2):
            for batch, stock in zip(loader, expected, strict=True):
                assert_same(batch, stock)
                batch[key].add_(1)
                batch.sample_id.clear()
    assert not any(next(iter(loader))[key].is_inference() for key in SHARED)


@pytest.fixture
def on_disk(tmp_path):
    """A dense and a sparse backed table, where anndata is installed."""
    opened = []
    if find_spec("anndata"):
        import anndata

        values = np.arange(22.0).reshape(11, 2)
        for mode, matrix in {"r": values, "r+": csr_matrix(-values)}.items():
            path = tmp_path / f"{len(opened)}.h5ad"
            var = pd.DataFrame(index=pd.Index(["z", "a"], dtype=object))
            with anndata.settings.override(allow_write_nullable_strings=True):
                anndata.AnnData(matrix, var=var).write_h5ad(path)
            opened.append(anndata.read_h5ad(path, backed=mode))
    yield opened
    for adata in opened:
        adata.file.close()


@pytest.mark.filterwarnings("ignore:The .(future.infer_string|mode.chained_assignment). option")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers(context, on_disk):
    """A spawned worker takes seconds to start, so one reads both from memory and from disk."""
    if context not in torch.multiprocessing.get_all_start_methods():
        pytest.skip(f"no {context} here")
    dataset = Subset(make_dataset(more=on_disk), [*range(10, -1, -1), 2])
    options = {"num_workers": 1, "multiprocessing_context": context, "persistent_workers": True}
    loader = kp.DataLoader(dataset, 4, **options)
    batches = [*loader, *loader]
    for found, expected in zip(batches, 2 * list(pyg.DataLoader(dataset, 4)), strict=True):
        assert_same(found, expected)
    assert batches[0].edge_index is batches[4].edge_index
    assert not any(batches[0][key].is_shared() for key in SHARED)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_stock_collation_in_workers():
    if "fork" not in torch.multiprocessing.get_all_start_methods():
        pytest.skip("no fork here")
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    assert_like_stock(make_dataset(transform=transforms.ToUndirected()), 6, **options)
    lists = list(pyg.DataListLoader(make_dataset(), 6, **options))
    assert type(lists[1]) is list
    assert_same(lists[1][0], make_dataset()[6])
    batches = iter(kp.DataLoader(make_dataset(transform=transforms.VirtualNode()), 11, **options))
    with pytest.raises(kp.AlignmentError, match="dropped, added or reordered"):
        next(batches)
    assert list(batches) == []  # Ends the worker, which the garbage collector does slowly.


@pytest.mark.filterwarnings("ignore:.*pin_memory.*:UserWarning")
def test_pin_memory():
    assert_like_stock(make_dataset(), 4, pin_memory=True)
    first, second, _ = kp.DataLoader(make_dataset(), 4, pin_memory=True)
    assert first.edge_index is second.edge_index
    assert first.edge_index.is_pinned() == first.x.is_pinned() == torch.cuda.is_available()


@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_device(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    first, second, _ = kp.DataLoader(make_dataset(), 4, device=device)
    collated = next(iter(kp.DataLoader(list(make_dataset()), 4, device=device)))
    assert first.edge_index is second.edge_index
    for key in (*SHARED, "x", "y"):
        assert first[key].device.type == collated[key].device.type == device
        assert first[key].shape == collated[key].shape
        assert device == "meta" or torch.equal(first[key], collated[key])


@pytest.mark.parametrize("excluded", [None, ["registry", "n_id"]])
def test_mixed_and_nameless_batches_are_refused(excluded):
    ours, other = make_dataset(), make_dataset(small_spec(widths={"H": 2}))
    nameless = ours[0]
    del nameless.registry
    for items, message in (
        ([ours[0], other[0]], "mixes priors"),
        (ConcatDataset([ours[:1], other[:1]]), "mixes priors"),
        ([nameless, ours[1]], "no registry"),
        ([ours[1], nameless], "no registry"),
        ([(ours[0], 0), (other[0], 1)], "mixes priors"),
    ):
        with pytest.raises(kp.AlignmentError, match=message):
            list(kp.DataLoader(items, 2, exclude_keys=excluded))


@pytest.mark.parametrize("kept", [[1, 0, 2, 3, 4], [0, 1, 2, 3]])
def test_moved_nodes_are_refused(kept):
    dataset = make_dataset()
    loader = kp.DataLoader(dataset, 4)
    list(loader)
    dataset.transform = lambda data: data.subgraph(torch.tensor(kept))
    with pytest.raises(kp.AlignmentError, match="dropped, added or reordered"):
        list(loader)

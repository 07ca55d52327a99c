"""Every value, label and edge of a PriorDataset sits under its own name."""

import os
import pickle
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from support import prior, small_spec
from torch_geometric.data import Batch, Data, Dataset

import kpnn2_pyg as kp

# Raised inside anndata 0.12 under pandas 3.
pytestmark = pytest.mark.filterwarnings(
    "ignore:The .(future.infer_string|mode.chained_assignment). option is deprecated"
)

SPEC = small_spec()
SPECS = {
    "layered": SPEC,
    "wide": small_spec(widths={"H": 3}),
    "adjacency": kp.parse_adjacency(prior("z>H a>H H>Y Y>H"), inputs=["z", "a"], outputs=["Y"]),
}
SAMPLES = ["s3", "s1", "s4", "s0", "s2"]
KINDS = pd.Series(list("ababc"), index=sorted(SAMPLES))


def make_table():
    values = np.arange(15.0).reshape(5, 3) + 1
    values[[0, 2, 2], [0, 0, 2]] = 0
    return pd.DataFrame(values, index=SAMPLES, columns=["z", "other", "a"])


def assert_holds(dataset, *tables):
    """Item by item and in one block, against lookups by name."""
    names = dataset.registry.names
    expected = torch.tensor(
        [
            [[t.loc[sample, name] if name in t else 0.0 for t in tables] for name in names]
            for sample in dataset.samples
        ],
        dtype=torch.float32,
    )
    assert [item.sample_id for item in dataset] == list(dataset.samples)
    torch.testing.assert_close(torch.stack([item.x for item in dataset]), expected)
    batch = next(iter(kp.DataLoader(dataset, len(dataset))))
    torch.testing.assert_close(batch.x, expected.flatten(0, 1))


@pytest.fixture
def anndata():
    return pytest.importorskip("anndata")


def make_adata(anndata, table, form="dense"):
    sparse = pytest.importorskip("scipy.sparse")
    convert = {"dense": np.array, "csr": sparse.csr_matrix, "csc": sparse.csc_matrix}[form]
    values = table.to_numpy()
    obs, var = (pd.DataFrame(index=axis.astype(object)) for axis in table.axes)
    adata = anndata.AnnData(convert(values * 3), obs=obs, var=var)
    adata.raw = adata[:, ::-1].copy()
    adata.X, adata.layers["double"] = convert(values), convert(values * 2)
    adata.obs["kind"] = pd.Categorical(KINDS[table.index], pd.Index(list("abc"), dtype=object))
    return adata


@pytest.fixture
def backed(anndata, tmp_path):
    opened = []

    def reopen(adata, mode="r"):
        path = tmp_path / f"{len(opened)}.h5ad"
        with anndata.settings.override(allow_write_nullable_strings=True):
            adata.write_h5ad(path)
        opened.append(anndata.read_h5ad(path, backed=mode))
        return opened[-1]

    yield reopen
    for adata in opened:
        adata.file.close()


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_items(spec):
    dataset = kp.PriorDataset(spec, make_table(), KINDS)
    assert isinstance(dataset, Dataset) and len(dataset) == 5
    assert dataset.registry is spec.registry and dataset.samples == tuple(SAMPLES)
    assert (dataset.channels, dataset.num_node_features) == (("value",), 1)
    assert_holds(dataset, make_table())
    item = dataset[-1]
    assert type(item) is Data and item.validate() and item.registry is spec.registry
    assert item.n_id.tolist() == list(range(spec.registry.num_nodes))
    edges = set(zip(*spec.registry.names_at(item.edge_index), strict=True))
    assert edges == set(spec.to_edgelist()[["source", "target"]].itertuples(index=False, name=None))
    assert (item.sample_id, item.y.tolist()) == ("s2", [0])
    assert "y" not in kp.PriorDataset(spec, make_table())[0]


def test_subsets_keep_names_and_labels():
    dataset = kp.PriorDataset(SPEC, make_table(), KINDS)
    mask = [False, True, False, True, True]
    for chosen in (mask, np.array(mask), torch.tensor(mask), np.array([1, 3, 4], np.int32)):
        assert dataset[chosen].samples == ("s1", "s0", "s2")
    subset = pickle.loads(pickle.dumps(dataset.shuffle()[1:][[2, 0, 2]]))
    assert_holds(subset, make_table())
    assert [subset.classes[code] for code in subset.y] == KINDS[list(subset.samples)].tolist()
    assert subset.num_classes == 3 and len(dataset[[]]) == 0
    with pytest.raises(kp.AlignmentError, match="2 entries for 5 samples"):
        dataset[[True, False]]
    with pytest.raises(IndexError):
        dataset[5]


def test_nothing_is_shared_with_items_or_the_table():
    def scramble(data):
        for key in ("x", "y", "edge_index", "n_id", "ppi_index"):
            data[key].add_(1)
        return data

    table = make_table()[["a", "z"]].astype("float32")
    y, graphs = np.arange(5), {"ppi": prior("a>z")}
    dataset = kp.PriorDataset(SPEC, table, y, graphs=graphs, transform=scramble)
    first = dataset[0].clone()
    table.iloc[:], y[:] = 9.0, 9
    for key, value in dataset[0]:
        assert torch.equal(value, first[key]) if torch.is_tensor(value) else value == first[key]


def test_the_registry_in_a_graph_is_enough():
    dataset = kp.PriorDataset(SPEC, make_table())
    for data in (dataset[1], Batch.from_data_list([dataset[1], dataset[0]])):
        assert kp.align_inputs(["z", "other", "a"], data).tolist() == [2, 0]
        scores = data.x.view(-1, SPEC.registry.num_nodes)
        named = kp.map_node_attributions(scores, data, axis="nodes")
        assert named.sel(node="a").values[0] == make_table().loc["s1", "a"]


@pytest.mark.parametrize("dtype", ["int64", "Int64", "Float64", object, pd.SparseDtype(float, 0)])
def test_column_types(dtype):
    if isinstance(dtype, pd.SparseDtype):
        pytest.importorskip("scipy")
    table = make_table().astype(dtype).assign(note="text")
    assert_holds(kp.PriorDataset(SPEC, table), make_table())


@pytest.mark.parametrize(
    ("change", "message", "offenders"),
    [
        (lambda t: t.drop(columns="a"), "lack 1 of.*fill=0.0", ["a"]),
        (lambda t: t.T, "transpose", ["a", "z"]),
        (lambda t: t.assign(H=1.0), "computes", ["H"]),
        (lambda t: t.set_axis(["z", "a", "a"], axis=1), "repeat", ["a"]),
        (lambda t: t.assign(a="1"), "does not hold numbers", ["a"]),
        (lambda t: t.replace(4.0, np.nan), "'z', in sample 's1'", ["z"]),
        (lambda t: t.astype("Int64").replace(4, pd.NA), "'z', in sample 's1'", ["z"]),
        (lambda t: t.replace(6.0, 1e300), "'a', in sample 's1'", ["a"]),
        (lambda t: t.to_numpy(), "not ndarray", []),
        (lambda t: {}, "no channel", []),
    ],
)
def test_bad_tables(change, message, offenders):
    with pytest.raises(kp.Kpnn2Error, match=message) as error:
        kp.PriorDataset(SPEC, change(make_table()))
    assert error.value.offenders == offenders


def test_fill():
    table = make_table().drop(columns="a").replace({4.0: np.nan, 10.0: -np.inf})
    dataset = kp.PriorDataset(SPEC, table, fill=-1)
    assert_holds(dataset, make_table().assign(a=-1.0).replace({4.0: -1.0, 10.0: -1.0}))
    assert dataset.missing == {"value": ("a",)} and table["z"].isna().any()
    with pytest.raises(kp.AlignmentError, match="lack 2 of"):
        kp.PriorDataset(SPEC, table.rename(columns=str.upper), fill=0.0)


@pytest.mark.parametrize(
    "options",
    [
        {"fill": np.nan},
        {"fill": "mean"},
        {"fill": True},
        {"layer": "counts"},
        {"use_raw": True},
        {"sample_dim": "cell"},
        {"classes": ["a"]},
        {"transform": [len]},
        {"graphs": [prior("a>z")]},
    ],
    ids=str,
)
def test_options_that_cannot_apply(options):
    with pytest.raises(kp.Kpnn2Error, match=next(iter(options))):
        kp.PriorDataset(SPEC, make_table(), **options)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("form", ["dense", "csr", "csc"])
def test_anndata(anndata, backed, form, on_disk):
    table = make_table()
    adata = make_adata(anndata, table, form)
    adata = backed(adata) if on_disk else adata
    for part in (adata, adata[[4, 0, 2], [2, 0]], adata[1:2]):
        for options, factor in (({}, 1), ({"layer": "double"}, 2), ({"use_raw": True}, 3)):
            dataset = kp.PriorDataset(SPEC, part, "kind", **options)
            assert dataset.samples == tuple(part.obs_names)
            assert [dataset.classes[c] for c in dataset.y] == KINDS[part.obs_names].tolist()
            assert_holds(dataset, table * factor)
    assert_holds(kp.PriorDataset(SPEC, adata)[[4, 1, 4, 0]], table)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("form", ["dense", "csr", "csc"])
def test_gaps_in_anndata(anndata, backed, form, on_disk):
    table = make_table().replace({4.0: np.nan, 2.0: np.nan})
    adata = make_adata(anndata, table, form)
    adata = backed(adata) if on_disk else adata
    with pytest.raises(kp.AlignmentError, match="for 'z', in sample 's1'"):
        list(kp.PriorDataset(SPEC, adata))
    assert_holds(kp.PriorDataset(SPEC, adata[:, :2], fill=7), table.fillna(7).assign(a=7))


@pytest.mark.parametrize("form", ["dense", "csr"])
def test_backed_rows_are_read_only_when_asked_for(anndata, backed, form):
    adata = backed(make_adata(anndata, make_table().replace(4.0, np.nan), form))
    dataset = kp.PriorDataset(SPEC, adata)
    adata.file.close()
    assert_holds(dataset[[2, 0]], make_table())
    os.utime(adata.filename, ns=(0, 0))
    with pytest.raises(kp.AlignmentError, match="has changed"):
        dataset[0]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_backed_in_forked_workers(anndata, backed):
    if "fork" not in torch.multiprocessing.get_all_start_methods():
        pytest.skip("no fork here")
    table = make_table()
    parts = [backed(make_adata(anndata, table)), backed(make_adata(anndata, table, "csr"), "r+")]
    dataset = kp.PriorDataset(SPEC, parts)
    rows = [[4, 0, 4], [1]]
    loader = kp.DataLoader(
        dataset, batch_sampler=rows, num_workers=1, multiprocessing_context="fork"
    )
    for batch, chosen in zip(loader, rows, strict=True):
        assert torch.equal(batch.x, torch.cat([dataset[i].x for i in chosen]))


def test_sparse_data_stay_sparse(anndata):
    sparse = pytest.importorskip("scipy.sparse")
    genes = [f"g{i}" for i in range(2000)]
    spec = kp.parse_layered(pd.DataFrame({"source": genes, "target": "Y"}))
    adata = anndata.AnnData(sparse.eye(2000, format="csr"))
    adata.var_names = genes
    dataset = kp.PriorDataset(spec, adata)
    assert len(pickle.dumps(dataset)) < 2000 * 2000 // 4
    assert spec.registry.names[dataset[17].x.argmax()] == "g17"


def test_bad_anndata_options(anndata):
    adata = make_adata(anndata, make_table())
    with pytest.raises(kp.Kpnn2Error, match="no layer 'counts'; it has 'double'"):
        kp.PriorDataset(SPEC, adata, layer="counts")
    with pytest.raises(kp.Kpnn2Error, match="Pass one"):
        kp.PriorDataset(SPEC, adata, layer="double", use_raw=True)
    with pytest.raises(kp.Kpnn2Error, match="'type'.*are 'kind'"):
        kp.PriorDataset(SPEC, adata, "type")
    del adata.raw
    with pytest.raises(kp.Kpnn2Error, match="no `.raw`"):
        kp.PriorDataset(SPEC, adata, use_raw=True)


@pytest.mark.filterwarnings("ignore:.*(old|Moving element|encoding metadata).*")
@pytest.mark.parametrize("mode", [None, "r"])
def test_pbmc68k(anndata, mode):
    if "KPNN2_PYG_DATA" not in os.environ:
        pytest.skip("set KPNN2_PYG_DATA to a folder with real/pbmc68k/10x_pbmc68k_reduced.h5ad")
    path = Path(os.environ["KPNN2_PYG_DATA"], "real/pbmc68k/10x_pbmc68k_reduced.h5ad")
    whole, adata = anndata.read_h5ad(path), anndata.read_h5ad(path, backed=mode)
    edges, _ = kp.prune(kp.datasets.reactome(), inputs=whole.var_names, root="output")
    spec = kp.parse_layered(edges)
    for use_raw, source in ((False, whole), (True, whole.raw.to_adata())):
        dataset = kp.PriorDataset(spec, adata, "bulk_labels", use_raw=use_raw)
        batch = next(iter(kp.DataLoader(dataset, 32, shuffle=True)))
        expected = source.to_df().loc[batch.sample_id, list(spec.input_nodes)]
        found = batch.x.view(32, -1)[:, spec.registry.inputs.tolist()]
        np.testing.assert_array_equal(found, expected)
        labels = whole.obs.loc[batch.sample_id, "bulk_labels"].tolist()
        assert [dataset.classes[code] for code in batch.y] == labels
    adata.file.close()


def test_data_array_axes_are_found_by_name():
    table = make_table().iloc[:3]
    array = xr.DataArray(table, dims=["p", "q"]).assign_coords(
        kind=("p", KINDS[table.index].values)
    )
    for form in (array, array.T):
        dataset = kp.PriorDataset(SPEC, form, "kind")
        assert_holds(dataset, table)
        assert [dataset.classes[code] for code in dataset.y] == KINDS[table.index].tolist()
    assert kp.PriorDataset(SPEC, array.drop_vars("p")).samples == ("0", "1", "2")
    with pytest.raises(kp.AlignmentError, match="None of the axes"):
        kp.PriorDataset(SPEC, array.drop_vars("q"))
    both = array.assign_coords(p=["a", "z", "s"])
    with pytest.raises(kp.AlignmentError, match="Several of the axes"):
        kp.PriorDataset(SPEC, both)
    for options in ({"feature_dim": "q"}, {"sample_dim": "p"}):
        assert_holds(kp.PriorDataset(SPEC, both, **options), both.to_pandas())
    with pytest.raises(kp.AlignmentError, match="must be one of"):
        kp.PriorDataset(SPEC, array, sample_dim="cell")


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_channels(spec):
    rna, protein = make_table(), -make_table()
    dataset = kp.PriorDataset(spec, {"rna": rna, "protein": protein.iloc[::-1, ::-1]})
    assert (dataset.channels, dataset.samples) == (("rna", "protein"), tuple(SAMPLES))
    assert_holds(dataset, rna, protein)
    assert kp.PriorDataset(spec, [rna, protein]).channels == ("0", "1")

    coords = {"assay": ["rna", "protein"], "donor": SAMPLES, "gene": rna.columns.tolist()}
    array = xr.DataArray(np.stack([rna, protein]), coords).transpose("gene", "assay", "donor")
    with pytest.raises(kp.AlignmentError, match="sample_dim"):
        kp.PriorDataset(spec, array)
    for dataset in (
        kp.PriorDataset(spec, array, sample_dim="donor"),
        kp.PriorDataset(spec, array.rename(donor="sample")),
        kp.PriorDataset(spec, array.rename(assay="channel")),
    ):
        assert dataset.channels == ("rna", "protein")
        assert_holds(dataset, rna, protein)


def test_channels_must_agree():
    table = make_table()
    for tables in ([table, table[1:]], [table[1:], table]):
        with pytest.raises(kp.AlignmentError, match="absent from table") as error:
            kp.PriorDataset(SPEC, tables)
        assert error.value.offenders == ["s3"]
    tables = {"rna": table, "protein": table[["z"]]}
    with pytest.raises(kp.AlignmentError, match="Channel 'protein': The data lack"):
        kp.PriorDataset(SPEC, tables)
    assert_holds(kp.PriorDataset(SPEC, tables, fill=0.0), *tables.values())


@pytest.mark.parametrize(
    ("y", "expected", "classes"),
    [
        (KINDS, [1, 1, 2, 0, 0], ("a", "b", "c")),
        (KINDS.astype("string").to_frame(), [1, 1, 2, 0, 0], ("a", "b", "c")),
        (KINDS.to_dict(), [1, 1, 2, 0, 0], ("a", "b", "c")),
        (xr.DataArray(KINDS.astype(object)), [1, 1, 2, 0, 0], ("a", "b", "c")),
        (KINDS.astype(pd.CategoricalDtype(list("cxba"))), [2, 2, 0, 3, 3], tuple("cxba")),
        (list("ababc"), [0, 1, 0, 1, 2], ("a", "b", "c")),
        (pd.Categorical([5, 3, 5, 3, 3]), [1, 0, 1, 0, 0], (3, 5)),
        (KINDS == "b", [1, 1, 0, 0, 0], None),
        (KINDS.map(ord).astype("Int32"), [98, 98, 99, 97, 97], None),
        ([2**40, 0, 1, 2, 3], [2**40, 0, 1, 2, 3], None),
        ([0, 0.5, 1, 2, 3], [0, 0.5, 1, 2, 3], None),
        (torch.arange(5.0).double(), [0.0, 1, 2, 3, 4], None),
        (np.eye(5)[:, :2], np.eye(5)[:, :2].tolist(), None),
        (pd.DataFrame({"u": 1, "v": np.arange(5.0)}, KINDS.index), None, None),
    ],
)
def test_labels(y, expected, classes):
    expected = torch.tensor(y.loc[SAMPLES].values.tolist() if expected is None else expected)
    dataset = kp.PriorDataset(SPEC, make_table(), y)
    torch.testing.assert_close(torch.cat([item.y for item in dataset]), expected)
    torch.testing.assert_close(dataset.y, expected)
    assert dataset.classes == classes


def test_a_test_set_gets_the_training_codes():
    table = make_table()
    train, test = kp.PriorDataset(SPEC, table, KINDS), table.loc[["s4", "s1"]]
    assert kp.PriorDataset(SPEC, test, KINDS).y.tolist() == [2, 1]
    assert kp.PriorDataset(SPEC, test, ["c", "b"], classes=train.classes).y.tolist() == [2, 1]
    assert kp.PriorDataset(SPEC, test, [10, 30], classes=np.array([30, 10])).y.tolist() == [1, 0]
    for classes, message in ((["a", "b"], "'c', which"), ([*"bcb"], "repeats"), ({"b"}, "ordered")):
        with pytest.raises(kp.Kpnn2Error, match=message):
            kp.PriorDataset(SPEC, test, KINDS, classes=classes)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (KINDS[1:], "absent from `y`: 's0'"),
        (KINDS.reset_index(drop=True), "to_numpy"),
        (pd.concat([KINDS, KINDS[:1]]), "'s0' is repeated"),
        (KINDS.replace("c", " "), "blank.*'s4'"),
        (KINDS.astype("category").where(KINDS != "c"), "blank.*'s4'"),
        (["a", np.nan, "a", "b", "b"], "blank.*'s1'"),
        ([0, 1, np.inf, 0, 0], "infinite.*'s4'"),
        (pd.array([0, 1, None, 0, 0]), "blank.*'s4'"),
        (["a", 1, "a", "b", "b"], "all numbers, all text"),
        ([0, 1], "each of the 5 samples"),
        (pd.DataFrame({"u": KINDS, "v": 1}), "one column"),
        ("kind", "as a Series"),
    ],
)
def test_bad_labels(y, message):
    with pytest.raises(kp.Kpnn2Error, match=message):
        kp.PriorDataset(SPEC, make_table(), y)


def test_repeated_samples_cannot_be_joined():
    table = make_table().iloc[[0, 1, 0]]
    assert kp.PriorDataset(SPEC, table, [0, 1, 0]).samples == ("s3", "s1", "s3")
    with pytest.raises(kp.AlignmentError, match="repeat sample 's3'"):
        kp.PriorDataset(SPEC, table, KINDS)


def named(edge_index):
    return [">".join(pair) for pair in zip(*SPEC.registry.names_at(edge_index), strict=True)]


def test_align_edges():
    table = prior("Q>a z>a H>H z>a", score=[3, 1, 2, 1])
    assert named(kp.align_edges(table, SPEC)) == ["z>a", "Q>a", "H>H"]
    directed = nx.from_pandas_edgelist(table, edge_attr="score", create_using=nx.MultiDiGraph)
    assert named(kp.align_edges(directed, SPEC)) == ["z>a", "Q>a", "H>H"]
    for graph, undirected in ((table, True), (nx.Graph(directed), False)):
        edges, weight = kp.align_edges(graph, SPEC, weight="score", undirected=undirected)
        assert edges.dtype == torch.int64 and weight.dtype == torch.float32
        found = dict(zip(named(edges), weight.tolist(), strict=True))
        assert found == {"z>a": 1, "a>z": 1, "Q>a": 3, "a>Q": 3, "H>H": 2} and len(weight) == 5
    assert kp.align_edges(nx.Graph(), SPEC).shape == (2, 0)
    own = kp.align_edges(SPEC.to_edgelist()[::-1], SPEC)
    assert torch.equal(own, kp.PriorDataset(SPEC, make_table())[0].edge_index)


def test_unknown_ends_are_dropped_on_request():
    table = prior("x>a z>a a>w", score=[np.nan, 2, 5])
    with pytest.raises(kp.AlignmentError, match="drop_unknown=True") as error:
        kp.align_edges(table, SPEC)
    assert error.value.offenders == ["w", "x"]
    edges, weight = kp.align_edges(table, SPEC, weight="score", drop_unknown=True)
    assert (named(edges), weight.tolist()) == (["z>a"], [2])


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (prior("A>Z"), {"drop_unknown": True}, "No edge"),
        (prior("a>z z>a", w=[1, 2]), {"weight": "w", "undirected": True}, "different weights"),
        (prior("a>z", w="high"), {"weight": "w"}, "not a finite number for 'a' -> 'z'"),
        (nx.Graph([("a", "z")]), {"weight": "w"}, "not a finite number"),
        (prior("a>z"), {"weight": "w"}, "no column 'w'"),
        (prior("a>z").assign(target=None), {}, "lacks a name"),
        (nx.Graph([(1, "1")]), {}, "all written"),
        ([("a", "z")], {}, "not list"),
        (prior("a>z"), {"num_graphs": 0}, "positive"),
    ],
)
def test_bad_edges(graph, options, message):
    with pytest.raises(kp.Kpnn2Error, match=message):
        kp.align_edges(graph, SPEC, **options)


def test_further_graphs():
    table, options = prior("a>z Q>H", w=[0.5, 2]), {"weight": "w", "undirected": True}
    graphs = {"ppi": kp.align_edges(table, SPEC, **options), "plain": table}
    dataset = kp.PriorDataset(SPEC, make_table(), graphs=graphs)
    assert named(dataset[0].plain_index) == ["a>z", "Q>H"]
    batch = Batch.from_data_list(list(dataset[:3]))
    tiled = kp.align_edges(table, SPEC, num_graphs=3, **options)
    torch.testing.assert_close((batch.ppi_index, batch.ppi_weight), tiled)
    for name in ("edge", "_ppi", "batch_effect", "my index"):
        with pytest.raises(kp.Kpnn2Error, match="cannot be called"):
            kp.PriorDataset(SPEC, make_table(), graphs={name: table})
    for wrong in (tiled[0], tiled[0].float(), (graphs["ppi"][0], tiled[1])):
        with pytest.raises(kp.AlignmentError, match="align_edges"):
            kp.PriorDataset(SPEC, make_table(), graphs={"ppi": wrong})


def test_samples_are_selected_by_name():
    spec = kp.parse_layered(pd.DataFrame({"source": ["a"], "target": "Y"}))
    table = pd.DataFrame({"a": [1.0, 2.0, 3.0]}, index=["r", "NA", "p"])
    dataset = kp.PriorDataset(spec, table, [10, 20, 30]).shuffle()
    for kind in (list, np.array, pd.Index, pd.Series, pd.Categorical):
        chosen = dataset[kind(["p", "r", "p"])]
        assert chosen.samples == ("p", "r", "p") and chosen.y.tolist() == [30, 10, 30]
    assert dataset[table["a"][::-1] == 1].samples == ("r",)
    with pytest.raises(kp.AlignmentError, match="absent from the dataset: 'q'"):
        dataset[["p", "q"]]
    with pytest.raises(IndexError):
        dataset[pd.Index([0, 1])]


@pytest.mark.parametrize("form", [np.asarray, pd.Series, torch.tensor])
@pytest.mark.parametrize(
    ("labels", "dtype"),
    [
        (20240101.0 + np.arange(4), torch.float64),
        (np.array([20240101.0, 20250101.0, 0, 0]), torch.float64),
        (1.7e9 + np.arange(4) * 1000.5, torch.float64),
        (np.array([0, 0.5, 1, 1 + 1e-9]), torch.float64),
        (np.array([0.1, 0.2, 0.3, 1e6]), torch.float32),
    ],
)
def test_float_labels_are_narrowed_only_if_that_keeps_them_apart(labels, dtype, form):
    spec = kp.parse_layered(pd.DataFrame({"source": ["a"], "target": "Y"}))
    dataset = kp.PriorDataset(spec, pd.DataFrame({"a": np.ones(4)}), form(labels))
    assert torch.equal(dataset.y, torch.tensor(labels).to(dtype)) and dataset.y.dtype == dtype
    assert dataset.num_classes == len(set(labels))

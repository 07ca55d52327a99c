"""Published files load as they are, with the counts that their sources state."""

import numpy as np
import pandas as pd
import pytest

import kpnn2_pyg as kp

RELATIONS = "reactome/reactome_pathways_relation_2025_01_14.txt.gz"
UNIPROT = "reactome/uniprot_2_reactome_2025_01_14.txt.gz"
NAMES = "reactome/reactome_pathways_names_2025_01_21.txt.gz"
GRAPHML = "graphml/21-genes_31-edges_Schade-data_estimation_output.graphml"


@pytest.mark.parametrize(
    ("reader", "files", "parse", "nodes", "edges"),
    [
        (kp.read_reactome, [RELATIONS, UNIPROT, NAMES], kp.parse_layered, 14_627, 49_708),
        (
            kp.read_reactome,
            [RELATIONS, "reactome/ReactomePathways.gmt.gz"],
            kp.parse_layered,
            14_133,
            123_374,
        ),
        (kp.read_edgelist, ["nest_vnn/ontology.txt"], kp.parse_layered, 849, 1_516),
        (kp.read_edgelist, ["lembas/macrophage-Model.tsv.gz"], kp.parse_adjacency, 1_128, 5_732),
        (kp.read_edgelist, ["collectri/collectri.csv.gz"], kp.parse_adjacency, 6_956, 43_178),
        (kp.read_obo, ["go/goslim_generic.obo.gz"], kp.parse_layered, 149, 213),
        (kp.read_gaf, ["go/goa_yeast.gaf"], kp.parse_layered, 232, 562),
        (kp.read_sif, ["sif/galFiltered.sif"], kp.parse_adjacency, 330, 358),
        (kp.read_graphml, [GRAPHML], kp.parse_adjacency, 21, 31),
    ],
)
def test_priors(real, reader, files, parse, nodes, edges):
    registry = parse(reader(*(real / name for name in files))).registry
    assert (registry.num_nodes, registry.num_edges) == (nodes, edges)


def test_the_extra_gmt_column_is_no_gene(real):
    edges = kp.read_gmt(real / "pnet_reactome/ReactomePathways.gmt.gz")
    assert edges.target.nunique() == 2_029
    assert "Reactome Pathway" not in set(edges.source)


def test_signalling_network(real):
    edges = kp.read_edgelist(real / "lembas/macrophage-Model.tsv.gz")
    assert edges.sign.value_counts().to_dict() == {0: 3_726, 1: 1_470, -1: 536}
    assert kp.read_table(real / "lembas/macrophage-Ligands.tsv", edges).shape == (23, 12)


def test_regulons(real):
    edges = kp.read_edgelist(real / "collectri/collectri.csv.gz", "target", "source")
    spec = kp.parse_layered(kp.separate_nodes(edges), sign="sign")
    assert (len(spec.hops), spec.registry.num_nodes) == (1, 6_956 + 922)


def test_proteomics_equals_pandas(real):
    path = real / "binn_aki/sample_datamatrix.csv.gz"
    table = kp.read_table(path, kp.read_reactome(real / RELATIONS, real / UNIPROT))
    expected = pd.read_csv(path, index_col=0).T
    assert (list(table.index), list(table.columns)) == (
        list(expected.index),
        list(expected.columns),
    )
    np.testing.assert_allclose(table, expected, rtol=1e-6)
    assert set(kp.read_labels(real / "binn_aki/sample_design_matrix.tsv", table)) == {1, 2}


def test_single_cells_from_r(real):
    edges = kp.datasets.reactome()
    table = kp.read_table(real / "baron_pancreas/Baron_H1_Data.csv.gz", edges)
    labels = kp.read_labels(real / "baron_pancreas/Baron_H1_Labels.csv", table, by_position=True)
    assert (table.shape, labels.nunique()) == ((1_937, 20_125), 14)
    with pytest.warns(UserWarning, match="as R rewrites it"):
        kp.prune(edges, table.columns)
    assert "HLA-A" in kp.prune(edges, kp.restore_names(table.columns, edges))[1].kept_inputs


def test_bare_matrices(real):
    genes, cells = (kp.read_labels(real / f"nest_vnn/{n}2ind.txt") for n in ("gene", "cell"))
    table = kp.read_table(real / "nest_vnn/cell2mutation.txt.gz", features=genes, samples=cells)
    assert table.shape == (1_244, 718)
    assert len(kp.read_labels(real / "nest_vnn/training_data.txt", column=2)) == 1_316


def test_an_old_h5ad(real):
    pytest.importorskip("anndata")
    path = real / "pbmc68k/10x_pbmc68k_reduced.h5ad"
    adata = kp.read_table(path, kp.datasets.reactome(), layer="raw")
    np.testing.assert_allclose(adata.to_df(), kp.datasets.pbmc()[0], rtol=1e-3)

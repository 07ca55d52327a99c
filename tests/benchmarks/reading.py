"""Readers and rewiring, beside what a user would write instead: cases for breadth.py."""

import gzip
import tempfile
from pathlib import Path

import networkx as nx
import obonet
import pandas as pd
from priors import generated, real

import kpnn2_pyg as kp

TEXT = {"dtype": str, "keep_default_na": False}


def plain_gmt(path):
    with gzip.open(path, "rt") as lines:
        rows = [line.rstrip("\n").split("\t") for line in lines]
    return pd.DataFrame([(gene, row[1]) for row in rows for gene in row[2:]]).drop_duplicates()


def plain_reactome(relations, mapping):
    tree = pd.read_csv(relations, sep="\t", names=["target", "source"], **TEXT)
    leaves = pd.read_csv(mapping, sep="\t", names=["source", "target", *"abcd"], **TEXT)
    edges = pd.concat([leaves[["source", "target"]], tree])
    return edges[edges.target.str.startswith("R-HSA")].drop_duplicates()


def files():
    with tempfile.TemporaryDirectory() as folder:
        for title, (ours, peer) in pairs(Path(folder)).items():
            name, peer_name = title.split(" / ")
            yield name, {"ours": ours, peer_name: peer}


def pairs(folder):
    def find(pattern):
        return next(real("").glob(pattern))

    relations, mapping = find("reactome/*relation*"), find("reactome/uniprot*")
    gmt, obo, regulons = find("reactome/*.gmt.gz"), find("go/*.obo.gz"), find("collectri/*")
    graphml, counts, proteins = find("graphml/*"), find("baron*/*Data*"), find("binn*/*datamatrix*")
    generated(1_000_000).to_csv(folder / "large.csv", index=False)
    signed = nx.from_pandas_edgelist(pd.read_csv(regulons), edge_attr=True, create_using=nx.DiGraph)
    nx.write_graphml(signed, folder / "large.graphml")
    reactome = kp.datasets.reactome()
    graph = nx.from_pandas_edgelist(reactome, create_using=nx.DiGraph)

    def table(path):
        return (
            lambda: kp.read_table(path, features_in="rows"),
            lambda: pd.read_csv(path, index_col=0).T.astype("float32"),
        )

    def network(path):
        return lambda: kp.read_graphml(path), lambda: nx.to_pandas_edgelist(nx.read_graphml(path))

    def edge_list(path):
        return (
            lambda: kp.read_edgelist(path),
            lambda: pd.read_csv(path, **TEXT).drop_duplicates(["source", "target"]),
        )

    return {
        "read_edgelist, CollecTRI / pandas": edge_list(regulons),
        "read_edgelist, 1M edges / pandas": edge_list(folder / "large.csv"),
        "read_gmt / a loop": (lambda: kp.read_gmt(gmt), lambda: plain_gmt(gmt)),
        "read_reactome / pandas": (
            lambda: kp.read_reactome(relations, mapping),
            lambda: plain_reactome(relations, mapping),
        ),
        "read_obo / obonet": (lambda: kp.read_obo(obo), lambda: obonet.read_obo(obo)),
        "read_graphml, 31 edges / NetworkX": network(graphml),
        "read_graphml, CollecTRI / NetworkX": network(folder / "large.graphml"),
        "read_table, proteins / pandas": table(proteins),
        "read_table, single cells / pandas": table(counts),
        "rewire / NetworkX": (
            lambda: kp.rewire(reactome),
            lambda: nx.double_edge_swap(nx.Graph(graph), len(reactome), 10**8, seed=0),
        ),
    }

"""Published studies, prepared as an analyst would. KPNN2_PYG_DATA names the folder of data."""

import os
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

import networkx as nx
import numpy as np
import pandas as pd

import kpnn2_pyg as kp

INTERFERON = ["Interferon Signaling", "Interferon alpha/beta signaling"]
T_CELL_RECEPTOR = [
    "TCR signaling",
    "Phosphorylation of CD3 and TCR zeta chains",
    "Translocation of ZAP-70 to Immunological synapse",
    "Generation of second messenger molecules",
]


class Study(NamedTuple):
    """``y`` is True for the class in which the ``known`` nodes are up."""

    edges: pd.DataFrame
    table: pd.DataFrame
    y: pd.Series
    known: list
    groups: pd.Series | None = None
    covariates: pd.DataFrame | None = None


def path(name):
    return Path(os.environ["KPNN2_PYG_DATA"]) / name


def parsed(edges, table):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Measured inputs are being dropped")  # p53 has dates
        return kp.parse_layered(kp.prune(edges, inputs=table.columns)[0])


def named(labels):
    return [
        node for node, label in kp.datasets.reactome().attrs["labels"].items() if label in labels
    ]


def log_cpm(counts, kind):
    """Samples x human symbols, for the genes with 10 reads in a quarter of the samples."""
    ids = pd.read_csv(path("example/gene_ids.csv.gz"))
    symbols = ids[ids["kind"] == kind].drop_duplicates("id").set_index("id")["symbol"]
    expressed = counts[(counts >= 10).mean(axis=1) >= 0.25].groupby(symbols).sum()
    return np.log2((expressed + 0.5) / counts.sum() * 1e6).T


@cache
def leukaemia_patients():
    folder = path("real/leukemia_all")
    chip = pd.read_csv(folder / "HG_U95Av2.chip", sep="\t", index_col=0)["Gene Symbol"]
    probes = pd.read_csv(folder / "expression.csv.gz", index_col=0)
    table = probes.join(chip, how="inner").groupby(chip.name).mean().T
    patients = pd.read_csv(folder / "samples.csv", index_col=0, dtype={"sample": str})
    return table, patients.loc[table.index]


@cache
def leukaemia():
    table, patients = leukaemia_patients()
    return Study(kp.datasets.reactome(), table, patients["lineage"] == "T", named(T_CELL_RECEPTOR))


@cache
def p53():
    table = pd.read_csv(path("real/p53/P53.txt.gz"), sep="\t", index_col=0).iloc[:, 1:]
    table = np.log2(table.groupby(level=0).mean().T.clip(lower=1))
    classes = pd.Series(path("real/p53/P53.cls").read_text().splitlines()[2].split(), table.index)
    hallmark = kp.read_gmt(path("real/hallmark/h.all.v7.0.symbols.gmt"))
    return Study(hallmark, table, classes == "WT", ["HALLMARK_P53_PATHWAY"])


@cache
def influenza(day="Day4"):
    folder = path("real/mouse_influenza")
    mice = pd.read_csv(folder / "GSE96870_coldata_cerebellum.csv", index_col=0)
    mice = mice[mice["time"].isin(["Day0", day])]
    counts = pd.read_csv(folder / "GSE96870_counts_cerebellum.csv.gz", index_col=0)[mice.index]
    table, y = log_cpm(counts, "mouse_symbol"), mice["time"] == day
    return Study(kp.datasets.reactome(), table, y, named(INTERFERON), covariates=mice[["sex"]])


@cache
def airway():
    lines = pd.read_csv(path("real/airway/airway_metadata.csv"), index_col=0)
    counts = pd.read_csv(path("real/airway/airway_rawcounts.csv.gz"), index_col=0)
    table, y = log_cpm(counts, "ensembl"), lines["dex"] == "treated"
    return Study(kp.datasets.reactome(), table, y, [], lines["celltype"])


def log_normalised(counts):
    return np.log1p(counts.div(counts.sum(axis=1), axis=0) * 1e4)


@cache
def kang():
    cells = kp.read_table(path("real/kang/kang.h5ad"))
    y, donors = cells.obs["group_id"] == "stim", cells.obs["donor"]
    return Study(
        kp.datasets.reactome(), log_normalised(cells.to_df()), y, named(INTERFERON), donors
    )


@cache
def b_cells():
    edges, (table, cell_types) = kp.datasets.reactome(), kp.datasets.pbmc()
    (receptor,) = named(["Signaling by the B Cell Receptor (BCR)"])
    beneath = nx.ancestors(nx.from_pandas_edgelist(edges, create_using=nx.DiGraph), receptor)
    known = [receptor, *sorted(beneath.intersection(edges["target"]))]
    return Study(edges, table, cell_types == "CD19+ B", known)


@cache
def pancreas():
    """The cells and their types."""
    folder, edges = path("real/baron_pancreas"), kp.datasets.reactome()
    counts = kp.restore_names(kp.read_table(folder / "Baron_H1_Data.csv.gz", edges), edges)
    types = kp.read_labels(folder / "Baron_H1_Labels.csv", counts, by_position=True)
    return log_normalised(counts), types


@cache
def nest():
    """The ontology, each cell line's mutations, and its mean response to palbociclib."""
    folder = path("real/nest_vnn")
    genes, lines = (kp.read_labels(folder / f"{kind}2ind.txt") for kind in ("gene", "cell"))
    table = kp.read_table(folder / "cell2mutation.txt.gz", features=genes, samples=lines)
    screens = pd.concat(
        pd.read_csv(folder / f"{part}_data.txt", sep="\t", names=["line", "drug", "auc", "screen"])
        for part in ("training", "test")
    )
    response = screens.groupby("line")["auc"].mean()
    return kp.read_edgelist(folder / "ontology.txt"), table.loc[response.index], response

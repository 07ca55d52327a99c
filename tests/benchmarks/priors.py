"""Priors of many shapes, each with one root. The published ones need KPNN2_PYG_DATA."""

import os
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pandas as pd

import kpnn2_pyg as kp


def real(name):
    return Path(os.environ["KPNN2_PYG_DATA"]) / "real" / name


def table(pairs):
    return pd.DataFrame(pairs, columns=["source", "target"])


def rooted(edges):
    return kp.prune(edges[["source", "target"]], root="output")[0]


def tiny():
    genes = [(f"g{(2 * i + j) % 12}", f"P{i}") for i in range(5) for j in range(4)]
    return rooted(table([*genes, *((f"P{i}", f"Q{i % 2}") for i in range(5)), ("g0", "Q0")]))


def chain(depth=2000):
    return table(list(pairwise(f"n{i}" for i in range(depth + 1))))


def hub(parents=100_000):
    return table([(f"g{i}", "hub") for i in range(parents)])


def nearly_dense(share=0.9, sizes=(512, 256, 128)):
    layers = [[f"L{layer}n{i}" for i in range(size)] for layer, size in enumerate(sizes)]
    edges = table([pair for below, above in pairwise(layers) for pair in product(below, above)])
    return rooted(edges.sample(frac=share, random_state=0))


def generated(size):
    """Genes feed sets, and sets a hierarchy of 12 levels: about 10 edges per node."""
    rng = np.random.default_rng(0)
    genes, sets, inner = size // 12, size // 60, size // 20
    lower = rng.integers(sets * 11 // 12, size=inner)
    upper = rng.integers((lower * 12 // sets + 1) * sets // 12 + 1, sets + 1)
    members = rng.choice(genes * sets, size - inner, replace=False)
    sources = [f"G{i}" for i in (members % genes).tolist()] + [f"S{i}" for i in lower.tolist()]
    targets = [f"S{i}" for i in np.r_[members // genes, upper].tolist()]
    return rooted(pd.DataFrame({"source": sources, "target": targets}))


def gene_sets():
    relations = real("reactome/reactome_pathways_relation_2025_01_14.txt.gz")
    return rooted(kp.read_reactome(relations, real("reactome/ReactomePathways.gmt.gz")))


def regulons():
    edges = kp.read_edgelist(real("collectri/collectri.csv.gz"), "target", "source")
    return rooted(kp.separate_nodes(edges))


PRIORS = {
    "20 nodes": tiny,
    "chain": chain,
    "hub": hub,
    "nearly dense": nearly_dense,
    "NeST": lambda: kp.read_edgelist(real("nest_vnn/ontology.txt"))[["source", "target"]],
    "CollecTRI": regulons,
    "Reactome": lambda: rooted(kp.datasets.reactome()),
    "GMT": gene_sets,
    "5M edges": lambda: generated(5_000_000),
}

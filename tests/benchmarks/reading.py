"""Readers and shaping against what a user would write instead, and a prior of 5 million edges.

KPNN2_PYG_DATA must name the folder that holds real/.
"""

import argparse
import gzip
import os
import tempfile
import time
from pathlib import Path

import networkx as nx
import numpy as np
import obonet
import pandas as pd
from measure import alternate, resident_megabytes, start
from priors import generated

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


def cases(real, folder):
    relations, mapping = (next(real.glob(f"reactome/*{part}*")) for part in ("relation", "uniprot"))
    gmt, obo = real / "reactome/ReactomePathways.gmt.gz", real / "go/goslim_generic.obo.gz"
    regulons, graphml = real / "collectri/collectri.csv.gz", next(real.glob("graphml/*"))
    counts, proteins = (next(real.glob(p)) for p in ("baron*/*Data*", "binn_aki/*datamatrix*"))
    generated(1_000_000).to_csv(folder / "large.csv", index=False)
    reactome = kp.datasets.reactome()
    graph = nx.from_pandas_edgelist(reactome, create_using=nx.DiGraph)

    def table(path):
        return (
            lambda: kp.read_table(path, features_in="rows"),
            lambda: pd.read_csv(path, index_col=0).T.astype("float32"),
        )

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
        "read_graphml / NetworkX": (
            lambda: kp.read_graphml(graphml),
            lambda: nx.to_pandas_edgelist(nx.read_graphml(graphml)),
        ),
        "read_table, proteins / pandas": table(proteins),
        "read_table, single cells / pandas": table(counts),
        "rewire / NetworkX, one swap per 3 edges": (
            lambda: kp.rewire(reactome),
            lambda: nx.double_edge_swap(nx.Graph(graph), len(reactome) // 3, 10**8, seed=0),
        ),
    }


def scale(folder):
    for size in (500_000, 5_000_000):
        path = folder / "large.csv"
        generated(size).to_csv(path, index=False)
        Path("/proc/self/clear_refs").write_text("5")
        times = [time.perf_counter()]
        edges = kp.read_edgelist(path)
        times.append(time.perf_counter())
        spec = kp.parse_layered(edges)
        times.append(time.perf_counter())
        kp.HopStack(spec)
        read, parse, build = np.diff([*times, time.perf_counter()])
        print(
            f"{len(edges):,} edges: read {read:.2f} s, parse {parse:.2f} s, build {build:.2f} s; "
            f"process peak {resident_megabytes('VmHWM'):,.0f} MB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    start(parser.parse_args().threads)
    with tempfile.TemporaryDirectory() as name:
        real = Path(os.environ["KPNN2_PYG_DATA"]) / "real"
        for title, (ours, peer) in cases(real, Path(name)).items():
            ms = alternate({"ours": ours, "peer": peer}, rounds=1, seconds=0.3)
            print(
                f"{title:42}{ms['ours']:9.1f} ms{ms['peer']:9.1f} ms{ms['peer'] / ms['ours']:6.1f}x"
            )
        scale(Path(name))

"""One `kpnn2-pyg fit` beside the same analysis scripted with PyDESeq2 and gseapy.

Run as ``python tests/benchmarks/count_studies.py [--runs 3] [--study airway]``, with
KPNN2_PYG_DATA set and pydeseq2 and gseapy installed. Each run is a new process on one core, timed
from its start to its written results. Flags that this script does not know go to `fit`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pandas as pd

PACKAGE = Path(__file__).parents[2] / "kpnn2_pyg"
# gseapy's own limits on the size of a set.
SMALLEST, LARGEST = 15, 500


class Study(NamedTuple):
    counts: str
    samples: str
    column: str
    reference: str
    flag: str
    other: str
    ids: str


STUDIES = {
    "airway": Study(
        "airway/airway_rawcounts.csv.gz",
        "airway/airway_metadata.csv",
        "dex",
        "control",
        "--groups",
        "celltype",
        "ensembl",
    ),
    "influenza": Study(
        "mouse_influenza/GSE96870_counts_cerebellum.csv.gz",
        "mouse_influenza/GSE96870_coldata_cerebellum.csv",
        "time",
        "Day0",
        "--covariates",
        "sex",
        "mouse_symbol",
    ),
}


def gene_sets():
    """Each Reactome pathway with all the genes beneath it."""
    import networkx as nx

    edges = pd.read_csv(PACKAGE / "datasets/example/reactome_edges.csv.gz", keep_default_na=False)
    graph, pathways = nx.from_pandas_edgelist(edges, create_using=nx.DiGraph), set(edges.target)
    return {name: sorted(nx.ancestors(graph, name) - pathways) for name in sorted(pathways)}


def scripted(study, out):
    """Translate, filter, test each gene with DESeq2's model, and run preranked GSEA."""
    import gseapy
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    counts = pd.read_csv(study.counts, index_col=0, keep_default_na=False)
    samples = pd.read_csv(study.samples, index_col=0).loc[counts.columns]
    ids = pd.read_csv(PACKAGE / "io/genes/gene_ids.csv.gz", dtype=str, keep_default_na=False)
    symbols = ids[ids.kind == study.ids].drop_duplicates("id", keep=False).set_index("id").symbol
    counts = counts.groupby(counts.index.map(symbols)).sum()
    counts = counts[(counts >= 10).sum(axis=1) >= 2].T
    design = f"~{study.other} + {study.column}"
    model = DeseqDataSet(counts=counts, metadata=samples, design=design, n_cpus=1, quiet=True)
    model.deseq2()
    sets = gene_sets()
    for target in sorted(set(samples[study.column]) - {study.reference}):
        test = DeseqStats(model, [study.column, target, study.reference], n_cpus=1, quiet=True)
        test.summary()
        scores = test.results_df["stat"].dropna().sort_values(ascending=False)
        found = gseapy.prerank(scores, sets, min_size=SMALLEST, max_size=LARGEST, threads=1, seed=0)
        found.res2d.to_csv(out / f"{target}.csv")


def seconds(arguments):
    start = time.perf_counter()
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--study", choices=STUDIES, action="append")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scripted", type=Path, help="only run the script, into this folder")
    options, flags = parser.parse_known_args()
    real = Path(os.environ["KPNN2_PYG_DATA"]) / "real"
    for name in options.study or STUDIES:
        study = STUDIES[name]
        study = study._replace(counts=real / study.counts, samples=real / study.samples)
        if options.scripted:
            scripted(study, options.scripted)
            continue
        with tempfile.TemporaryDirectory() as out:
            fit = ["-m", "kpnn2_pyg", "fit", "--prior", "reactome", "--data", study.counts]
            fit += ["--labels", study.samples, "--column", study.column, "--out", out, *flags]
            fit += ["--reference", study.reference, study.flag, study.other]
            script = [__file__, "--study", name, "--scripted", out]
            runs = [(seconds(fit), seconds(script)) for _ in range(options.runs)]
        ours, theirs = map(statistics.median, zip(*runs, strict=True))
        print(f"{name}: fit {ours:.1f} s, PyDESeq2 and gseapy {theirs:.1f} s, {theirs / ours:.1f}x")


if __name__ == "__main__":
    main()

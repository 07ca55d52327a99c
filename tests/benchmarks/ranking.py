"""How long a ranking and the demo take, beside GSEA. Run by science.py, on an idle machine."""

import subprocess
import sys
import tempfile
import time

import studies
from methods import gene_sets

import kpnn2_pyg as kp


def seconds(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def speed(random, peers, run):
    """T against B leukaemia, 128 samples on Reactome. GSEA permutes the labels 1,000 times."""
    study = studies.leukaemia()
    spec = studies.parsed(study.edges, study.table)
    first, ours = (
        seconds(lambda: kp.rank_nodes(spec, study.table, study.y, progress=False)) for _ in range(2)
    )
    text = f"ranking with controls: {ours:.1f} s on one thread ({first:.1f} s on the first call)"
    if "GSEA" in peers:
        import gseapy

        table = study.table[list(spec.input_nodes)]
        sets, classes = (
            gene_sets(spec, table.columns),
            study.y.map({True: "T", False: "B"}).tolist(),
        )
        options = {"permutation_type": "phenotype", "permutation_num": 1000, "threads": 2}
        theirs = seconds(lambda: gseapy.gsea(table.T, sets, classes, min_size=3, **options))
        yield 5 * first <= theirs, f"{text}; GSEA {theirs:.1f} s on two, {theirs / ours:.0f}x"
    else:
        yield True, text
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "kpnn2_pyg", "demo", "--out", folder]
        demo = seconds(lambda: subprocess.run(command, check=True, capture_output=True))
    yield demo < 60, f"kpnn2-pyg demo: {demo:.0f} s"


CHECKS = [speed]

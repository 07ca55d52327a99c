"""One epoch over a generated, sparse, backed AnnData, and the memory that it takes."""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import torch
from measure import load_prior, resident_megabytes, start

import kpnn2_pyg as kp

BLOCK = 10_000


def generate(path, genes, cells, per_cell):
    """Counts in CSR, written a block at a time. Label 1 doubles a tenth of the genes."""
    random, step = np.random.default_rng(0), len(genes) // per_cell
    labels = random.integers(2, size=cells)
    obs = pd.DataFrame({"label": labels}, index=[f"cell{i}" for i in range(cells)])
    anndata.AnnData(obs=obs, var=pd.DataFrame(index=genes)).write_h5ad(path)
    with h5py.File(path, "r+") as file:
        matrix = file.create_group("X")
        encoding = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0"}
        matrix.attrs.update(encoding, shape=(cells, len(genes)))
        matrix["indptr"] = np.arange(cells + 1) * per_cell
        data = matrix.create_dataset("data", cells * per_cell, np.float32)
        indices = matrix.create_dataset("indices", cells * per_cell, np.int32)
        for first in range(0, cells, BLOCK):
            label = labels[first : first + BLOCK, None]
            shape = len(label), per_cell
            columns = np.arange(per_cell) * step + random.integers(step, size=shape)
            counts = random.integers(1, 4, shape) * (1 + label * (columns < len(genes) // 10))
            span = slice(first * per_cell, first * per_cell + columns.size)
            data[span], indices[span] = counts.ravel(), columns.ravel()


def train(path, batch_size, threads):
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    spec = kp.parse_layered(load_prior()[0], widths={"output": 2})
    model = kp.HopStack(spec)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(len(spec.input_nodes))).sum().backward()
    Path("/proc/self/clear_refs").write_text("5")
    before, began = resident_megabytes("VmRSS"), time.perf_counter()

    dataset = kp.PriorDataset(spec, anndata.read_h5ad(path, backed="r"), "label")
    losses, sizes = [], []
    for batch in kp.DataLoader(dataset, batch_size, shuffle=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch), batch.y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        sizes.append(resident_megabytes("VmRSS") - before)
    return {
        "File (MB)": path.stat().st_size / 2**20,
        "Added memory a tenth of the way (MB)": sizes[len(sizes) // 10],
        "Added memory at the end (MB)": sizes[-1],
        "Added memory at its peak (MB)": resident_megabytes("VmHWM") - before,
        "Seconds": time.perf_counter() - began,
        "First loss": losses[0],
        "Mean of the last ten": np.mean(losses[-10:]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--per-cell", type=int, default=1000, help="stored counts per cell")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    start(options.threads)

    measured = kp.parse_layered(load_prior()[0]).input_nodes
    genes = [*measured, *(f"other{i}" for i in range(20_000 - len(measured)))]
    columns = {}
    for cells in options.cells:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "cells.h5ad"
            generate(path, genes, cells, options.per_cell)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                columns[cells] = pool.apply(train, (path, options.batch, options.threads))
    print(pd.DataFrame(columns).round(2).to_string())


if __name__ == "__main__":
    main()

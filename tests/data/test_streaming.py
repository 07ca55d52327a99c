"""Training on a backed AnnData holds a batch in memory, not the matrix."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DistributedSampler

import kpnn2_pyg as kp

anndata = pytest.importorskip("anndata")
sparse = pytest.importorskip("scipy.sparse")


def test_a_rank_trains_on_its_share_in_a_fraction_of_the_matrix_s_memory(tmp_path):
    cells, genes = [f"c{i}" for i in range(3000)], [f"g{i}" for i in range(2000)]
    counts = np.random.default_rng(0).integers(2, size=(len(cells), len(genes))).astype(np.float32)
    obs = pd.DataFrame({"label": counts[:, 0].astype(int)}, index=cells)
    matrix = sparse.csr_matrix(counts)
    anndata.AnnData(matrix, obs, pd.DataFrame(index=genes)).write_h5ad(tmp_path / "cells.h5ad")
    edges = pd.DataFrame({"source": genes[::2], "target": "Y"})
    spec = kp.parse_layered(edges, widths={"Y": 2})
    model, seen = kp.HopStack(spec), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model(torch.ones(len(edges))).sum().backward()

    # This follows NumPy's and Python's memory, which is where rows are read to.
    tracemalloc.start()
    try:
        adata = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
        dataset = kp.PriorDataset(spec, adata, "label")
        sampler = DistributedSampler(dataset, num_replicas=2, rank=1)
        for batch in kp.DataLoader(dataset, 32, sampler=sampler):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), batch.y).backward()
            optimizer.step()
            assert torch.equal(batch.x.view(len(batch), -1)[:, 0], batch.y.float())
            seen += batch.sample_id
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    adata.file.close()

    assert seen == [cells[row] for row in sampler]
    assert peak < (matrix.data.nbytes + matrix.indices.nbytes) / 5
    assert (model.hops[0].weight.view(2, -1).diff(dim=0).argmax() == 0).item()

"""Loading Reactome, beside PyG's loader and beside bare tensors. See docs/performance.md."""

import argparse
import copy

import pandas as pd
import torch
from measure import alternate, load_prior, start
from torch_geometric.loader import DataLoader as StockLoader

import kpnn2_pyg as kp


def drain(loader):
    def run():
        for _ in loader:
            pass

    return run


def ready_made(dataset):
    """The stock loader's best case: a list of items that share one edge_index."""
    first, items = dataset[0], []
    for item in dataset:
        items.append(copy.copy(first).update({k: item[k] for k in ("x", "y", "sample_id")}))
    return items


def epoch(spec, batches):
    """``batches()`` yields pairs of the model's input and its labels."""
    model = kp.HopStack(spec)
    optimizer = torch.optim.Adam(model.parameters())

    def run():
        for given, y in batches():
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(given), y).backward()
            optimizer.step()

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--steps", type=int, default=16, help="batches in an epoch")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    start(options.threads)

    spec, size = kp.parse_layered(load_prior()[0]), options.batch
    x = torch.randn(options.steps * size, len(spec.input_nodes))
    y = torch.randn(len(x), 1)
    dataset = kp.PriorDataset(spec, pd.DataFrame(x.numpy(), columns=spec.input_nodes), y)
    loader = kp.DataLoader(dataset, size, shuffle=True)

    one_batch = dataset.shuffle()[:size]
    calls = {
        "kp.DataLoader": drain(loader),
        "PyG's loader": drain(StockLoader(one_batch, size, shuffle=True)),
        "PyG's loader, ready-made items": drain(
            StockLoader(ready_made(one_batch), size, shuffle=True)
        ),
    }
    ms = alternate(calls, options.rounds, seconds=0.3)
    ours = ms.pop("kp.DataLoader") / options.steps
    print(f"\nOne shuffled batch of {size}: {ours:.2f} ms with kp.DataLoader")
    for name, value in ms.items():
        print(f"  {name}: {value:.0f} ms ({value / ours:.0f}x)")

    def shuffled():
        return ((x.index_select(0, rows), y[rows]) for rows in torch.randperm(len(x)).split(size))

    calls = {
        "loader": epoch(spec, lambda: ((batch, batch.y) for batch in loader)),
        "bare tensors, shuffled": epoch(spec, shuffled),
        "bare tensors, in order": epoch(
            spec, lambda: zip(x.split(size), y.split(size), strict=True)
        ),
    }
    ms = alternate(calls, options.rounds, seconds=0.3)
    ours = ms.pop("loader")
    print(f"\nAn epoch of {options.steps} steps: {ours:.0f} ms through loader and stack(batch)")
    for name, value in ms.items():
        print(f"  {name}: {value:.0f} ms (the loader takes {ours / value:.2f}x as long)")


if __name__ == "__main__":
    main()

"""Test accuracy of SAN over 10 seeds on three tasks, beside simple baselines.

With --validate no test sample is read: settings are compared on folds of the training samples,
or on other meshes. The drifters need KPNN2_PYG_DATA.
"""

import argparse
import os
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import torch
from scipy.linalg import null_space
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn.functional import cross_entropy

import kpnn2_pyg as kp


def accuracy(logits, y):
    return (logits.argmax(dim=1) == y).float().mean().item()


def logistic(x, y, x_test, y_test, scaled=False):
    model = make_pipeline(*[StandardScaler()] * scaled, LogisticRegression(max_iter=1000))
    return model.fit(x.numpy(), y.numpy()).score(x_test.numpy(), y_test.numpy())


def harmonic_basis(cx):
    return torch.tensor(null_space(cx.hodge_laplacian(1).toarray()), dtype=torch.float32)


def fit(model, loss, lr, epochs):
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for _ in range(epochs):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def karate(seed, validate):
    graph = nx.karate_club_graph()
    cx, y = (
        kp.lift(graph),
        torch.tensor([graph.nodes[n]["club"] == "Officer" for n in graph]).long(),
    )
    train, test = train_test_split(np.arange(34), train_size=16, stratify=y, random_state=seed)
    if validate:
        train, test = train_test_split(train, test_size=4, stratify=y[train], random_state=seed)
    x = torch.tensor(np.linalg.eigh(cx.hodge_laplacian(0).toarray())[1][:, :2]).float()
    data = cx.to_data(1, cx.move(x, 0, 1, signed=False))
    model = nn.Sequential(kp.SAN(2, 16, harmonic_steps=0), nn.Linear(16, 2))

    def logits():
        return cx.move(model(data), 1, 0, signed=False)

    fit(model, lambda: cross_entropy(logits()[train], y[train]), lr=0.05, epochs=60)
    side = (x[:, 1] > 0).long()
    side = side if (side[train] == y[train]).float().mean() > 0.5 else 1 - side
    return {
        "SAN": accuracy(logits()[test], y[test]),
        "sign of the second eigenvector": (side[test] == y[test]).float().mean().item(),
        "logistic regression, eigenvectors": logistic(x[train], y[train], x[test], y[test], True),
    }


def drifters(seed, validate):
    folder = Path(os.environ["KPNN2_PYG_DATA"]) / "real" / "ocean_drifters"
    cx = kp.lift(pd.read_csv(folder / "edges.csv"))
    table = pd.read_csv(folder / "trajectories.csv")
    x, y = cx.flows(table.nodes.str.split()), torch.tensor(table.anticlockwise.to_numpy())
    train, test = (np.flatnonzero(table.split == part) for part in ("train", "test"))
    if validate:
        folds = StratifiedKFold(5, shuffle=True, random_state=seed // 5).split(train, y[train])
        train, test = (train[part] for part in list(folds)[seed % 5])

    def score(**options):
        body = nn.Sequential(kp.SAN(1, 4, signed=True, **options), nn.Tanh())
        model, seen = kp.SimplexReadout(cx, 1, 4, 2, body=body), cx.to_data(1, x[train])
        fit(model, lambda: cross_entropy(model(seen), y[train]), lr=0.01, epochs=20)
        return accuracy(model(cx.to_data(1, x[test])), y[test])

    raw, harmonic = x[..., 0], x[..., 0] @ harmonic_basis(cx)
    return {
        "SAN": score(harmonic_steps=200, harmonic_gain=20),
        "SAN, default harmonic term": score(),
        "logistic regression, flows": logistic(raw[train], y[train], raw[test], y[test]),
        "logistic regression, harmonic coordinates": logistic(
            harmonic[train], y[train], harmonic[test], y[test], True
        ),
    }


class FlowNet(nn.Module):
    """No weight belongs to an edge: magnitudes are pooled over the whole complex."""

    def __init__(self, signed):
        super().__init__()
        options = {"hops": 1, "signed": signed}
        self.first = kp.SANConv(1, 8, harmonic_steps=500, harmonic_gain=20, **options)
        self.second = kp.SANConv(8, 8, harmonic_steps=0, **options)
        self.expand = nn.Sequential(nn.Linear(8, 32), nn.ReLU())
        self.head = nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 2))

    def forward(self, x, *graph):
        features = self.expand(self.second(self.first(x, *graph).tanh(), *graph).abs())
        return self.head(torch.cat([features.mean(dim=1), features.amax(dim=1)], dim=1))


def flows(seed, validate):
    cx, walks, labels, _ = kp.two_hole_walks(1200, seed=seed + (100 if validate else 1000))
    (x, x_test), (y, y_test) = cx.flows(walks).split(1000), torch.tensor(labels).split(1000)
    data = cx.to_data(1)
    edges, types, weights = data.edge_index, data.edge_type, data.edge_weight
    # Each test walk gets its own orientation of the edges, in the flow and in the Laplacians.
    flips = torch.randint(2, x_test.shape) * 2.0 - 1
    x_test = x_test * flips

    def score(signed):
        model = FlowNet(signed)
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6 * 20)
        for _ in range(6):
            for batch in torch.randperm(1000).split(50):
                optimizer.zero_grad()
                cross_entropy(model(x[batch], edges, types, weights), y[batch]).backward()
                optimizer.step()
                schedule.step()
        model.eval().requires_grad_(False)
        logits = [
            model(flow[None], edges, types, weights * flip[edges].prod(dim=0))
            for flow, flip in zip(x_test, flips[..., 0], strict=True)
        ]
        return accuracy(torch.cat(logits), y_test)

    return {
        "SAN, signed": score(True),
        "SAN, unsigned": score(False),
        "logistic regression, flows": logistic(x[..., 0], y, x_test[..., 0], y_test),
        "logistic regression, absolute flows": logistic(
            x[..., 0].abs(), y, x_test[..., 0].abs(), y_test
        ),
    }


def main():
    tasks = {task.__name__: task for task in (karate, drifters, flows)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(tasks), default=list(tasks))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--validate", action="store_true")
    options = parser.parse_args()
    for name in options.tasks:
        rows = []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            rows.append(tasks[name](seed, options.validate))
        summary = pd.DataFrame(rows).agg(["mean", "std", "min"]).T
        print(f"{name}\n{summary.round(3).to_string()}\n", flush=True)


if __name__ == "__main__":
    main()

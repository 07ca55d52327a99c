"""The built-in example from end to end: blood cell types from Reactome pathways."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor, nn
from tqdm import tqdm

import kpnn2_pyg as kp

_EPOCHS = 100
_BATCH_SIZE = 64
_FOLDS = 5
_GENE_DROPOUT = 0.6
_TOP = 3


class PathwayClassifier(nn.Module):
    """A linear head on every pathway's activation. It keeps the scaling it was trained with."""

    mean: Tensor
    scale: Tensor

    def __init__(self, spec: kp.LayeredSpec, classes: int) -> None:
        super().__init__()
        self.pathways = spec.hidden_nodes + spec.output_nodes
        self.stack = kp.HopStack(spec, act="tanh", dropout=0.2)
        self.head = nn.Linear(len(self.pathways), classes)
        self.register_buffer("mean", torch.zeros(len(spec.input_nodes)))
        self.register_buffer("scale", torch.ones(len(spec.input_nodes)))

    def activations(self, x: Tensor) -> Tensor:
        x = nn.functional.dropout((x - self.mean) / self.scale, _GENE_DROPOUT, self.training)
        return self.stack(x, return_activations=self.pathways)[1]

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.activations(x))


def run_demo(seed: int = 0, checkpoint: Path | None = None) -> float:
    """Prune, train, score, save and reload, printing each step. Returns held-out accuracy."""
    torch.manual_seed(seed)
    table, cell_types = kp.datasets.pbmc()
    edges, report = kp.prune(kp.datasets.reactome(), inputs=table.columns)
    spec = kp.parse_layered(edges)
    print(f"Reactome, cut to the genes measured in {len(table)} blood cells. {report}")
    print(f"Network: {len(spec.input_nodes)} genes, {len(edges):,} edges, {len(spec.hops)} hops.")

    x = torch.tensor(table.to_numpy()[:, kp.align_inputs(table.columns, spec)])
    codes, classes = pd.factorize(cell_types, sort=True)
    y = torch.tensor(codes)
    shuffled = torch.randperm(len(y))
    by_class = shuffled[y[shuffled].argsort(stable=True)]
    predicted = torch.empty_like(y)
    contributions = torch.empty(len(y), len(classes), len(spec.hidden_nodes + spec.output_nodes))
    with tqdm(total=_FOLDS * _EPOCHS, desc="Training", unit="epoch") as progress:
        for fold in range(_FOLDS):
            test = torch.isin(torch.arange(len(y)), by_class[fold::_FOLDS])
            model = PathwayClassifier(spec, len(classes))
            _train(model, x[~test], y[~test], progress)
            with torch.no_grad():
                predicted[test] = model(x[test]).argmax(dim=1)
                contributions[test] = model.activations(x[test])[:, None] * model.head.weight

    accuracy = (predicted == y).float().mean().item()
    print(f"Held-out accuracy: {accuracy:.3f} ({len(classes)} cell types, {_FOLDS} folds)")
    named = kp.map_node_attributions(
        contributions,
        spec,
        nodes=model.pathways,
        dims=["observation", "class", "node"],
        coords={"observation": cell_types.index, "class": classes},
    )
    _print_top_pathways(named, cell_types)
    _save_and_reload(model, x, checkpoint)
    return accuracy


def _train(model: PathwayClassifier, x: Tensor, y: Tensor, progress: tqdm) -> None:
    model.mean.copy_(x.mean(dim=0))
    model.scale.copy_(x.std(dim=0).mean())
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    steps = _EPOCHS * int(np.ceil(len(x) / _BATCH_SIZE))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for _ in range(_EPOCHS):
        for rows in torch.randperm(len(x)).split(_BATCH_SIZE):
            loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        progress.update()
    model.eval()


def _print_top_pathways(contributions: xr.DataArray, cell_types: pd.Series) -> None:
    scores = kp.aggregate_node_attributions(contributions, cell_types, method="class_difference")
    labels = scores["label"].to_series()
    print("\nTop pathways, by how much more they add to a type's logit in its own held-out cells")
    print("than in the others (descriptive scores, not significance tests):")
    for cell_type, row in scores["class_score"].to_pandas().iterrows():
        print(f"  {cell_type}")
        for node, score in row.nlargest(_TOP).items():
            print(f"    {score:.3f}  {labels[node]} ({node})")


def _save_and_reload(model: PathwayClassifier, x: Tensor, checkpoint: Path | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = checkpoint or Path(folder) / "demo.safetensors"
        kp.save_checkpoint(path, model)
        reloaded = PathwayClassifier(kp.load_spec(path), model.head.out_features).eval()
        kp.load_checkpoint(path, reloaded)
    torch.testing.assert_close(reloaded(x), model(x), rtol=0, atol=0)
    print("\nSaved the last fold's model and reloaded it: identical predictions.")
    print(f"It is in {checkpoint}." if checkpoint else "Keep it with --checkpoint FILE.")

import re

import torch
from support import ConvNet
from torch_geometric.explain import GNNExplainer
from torch_geometric.nn import GATConv

import kpnn2_pyg as kp
from kpnn2_pyg.cli import main


def test_the_example_data():
    edges, (table, cell_types) = kp.datasets.reactome(), kp.datasets.pbmc()
    spec = kp.parse_layered(edges)
    assert (len(edges), len(spec.input_nodes), len(spec.layer_dims)) == (49_384, 11_342, 13)
    assert set(edges.target) <= set(edges.attrs["labels"])
    assert (table.shape, cell_types.nunique()) == ((700, 765), 10)
    assert len(kp.prune(edges, inputs=table.columns)[1].kept_inputs) == 505


def test_the_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--repeats", "1", "--folds", "3"]) == 0
    printed = capsys.readouterr().out
    assert "535 of 11,342" in printed
    assert re.search(r"CD19\+ B\n(    .*\n)*?    .*BCR", printed)
    assert (tmp_path / "kpnn2-demo/report.html").read_text().count("<img") == 3 * 10 + 2
    table, cell_types = kp.datasets.pbmc()
    predicted = kp.Predictor.load("kpnn2-demo/model.safetensors").predict(table).prediction
    assert (predicted == cell_types).mean() > 0.8


def test_a_mixed_model_trains_from_a_loader_and_is_explained_by_name():
    table, cell_types = kp.datasets.pbmc()
    edges, _ = kp.prune(kp.datasets.reactome(), inputs=table.columns, outputs=["R-HSA-1280218"])
    spec = kp.parse_layered(edges)
    dataset = kp.PriorDataset(spec, table, (cell_types == "CD19+ B").astype(int)).shuffle()
    model = ConvNet(spec, GATConv)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(8):
        for batch in kp.DataLoader(dataset[:500], batch_size=50, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch.x, batch.edge_index), batch.y).backward()
            optimizer.step()
    batch = next(iter(kp.DataLoader(dataset[500:], batch_size=200)))
    predicted = model(batch.x, batch.edge_index).argmax(dim=1)
    assert (predicted == batch.y).float().mean() > 0.95
    config = {"mode": "multiclass_classification", "task_level": "graph", "return_type": "raw"}
    explainer = kp.Explainer(model, GNNExplainer(30, lr=0.1), "model", config, "object")
    scores = explainer(batch, cohort=True).node_scores().to_series()
    assert {"CD79A", "CD79B"} & set(scores[list(spec.input_nodes)].nlargest(5).index)

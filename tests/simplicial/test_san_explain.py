"""Explanations of SAN models, named by simplex."""

import copy

import networkx as nx
import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric import explain
from torch_geometric.data import Batch

import kpnn2_pyg as kp

KITE = kp.lift([("a", "b", "c"), ("c", "d")])
CONFIG = {"mode": "regression", "task_level": "graph", "return_type": "raw"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.san = kp.SAN(2, 4, 2, heads=2, signed=True)
        self.readout = kp.SimplexReadout(KITE, 1, 4, 1)

    def forward(self, x, edge_index, edge_type, edge_weight):
        hidden = self.san(x, edge_index, edge_type, edge_weight)
        return self.readout(KITE.to_data(1, hidden.reshape(-1, 4, 4)))


def both_forms(x):
    """Signals that share one graph, and a batch of them."""
    return KITE.to_data(1, x), Batch.from_data_list([KITE.to_data(1, rows) for rows in x])


def graph_of(data):
    return data.edge_index, data.edge_type, data.edge_weight


def test_attributions_by_simplex():
    model, x = Net(), torch.randn(3, 4, 2, requires_grad=True)
    graph = graph_of(KITE.to_data(1))
    out, closed = model(x, *graph), x * torch.tensor([1, 0, 1, 1])[:, None]
    products = (x * torch.autograd.grad(out.sum(), x)[0]).sum(dim=2).detach()
    for data in both_forms(x.detach()):
        scores = kp.node_attributions(model, data, method="activation_x_gradient")
        assert scores.node.values.tolist() == ["a|b", "a|c", "b|c", "c|d"]
        np.testing.assert_allclose(scores, products, atol=1e-6)
        chained = copy.deepcopy(model.readout)
        chained.body = model.san
        assert scores.equals(kp.node_attributions(chained, data, method="activation_x_gradient"))
        knockout = kp.node_attributions(model, data, method="knockout").sel(node="a|c")
        np.testing.assert_allclose(
            knockout, (out - model(closed, *graph)).detach()[:, 0], atol=1e-6
        )
        shares = kp.node_attributions(model, data, n_steps=20).sum("node")
        np.testing.assert_allclose(shares, (out - model.readout.bias).detach()[:, 0], atol=1e-3)


@pytest.mark.parametrize("cohort", [False, True])
def test_masks_reach_the_right_pair_of_each_signal(cohort):
    model, x, data = Net(), torch.randn(3, 4, 2), KITE.to_data(1)
    explainer = kp.Explainer(model, explain.GNNExplainer(2), "model", CONFIG, "object", "object")
    for form in both_forms(x):
        found = explainer(form, cohort=cohort)
        masks = found.edge_mask.view(-1, data.num_edges).expand(3, -1)
        predicted = explainer.get_masked_prediction(form, edge_mask=found.edge_mask, cohort=cohort)
        for rows, mask, expected in zip(x, masks, predicted, strict=True):
            explain.algorithm.utils.set_masks(model, mask, data.edge_index, apply_sigmoid=False)
            torch.testing.assert_close(model(rows, *graph_of(data))[0], expected)
            explain.algorithm.utils.clear_masks(model)
        scores, named = found.edge_scores(), kp.label_pairs(masks[2], data)
        last = scores if cohort else scores.sel(observation=2)
        assert last.to_series().to_dict() == named.to_series().to_dict()
        assert found.node_scores().sizes["node"] == 4
        found.node_mask.fill_(1)
        found.edge_mask[::3] = 0
        kept = found.get_explanation_subgraph().edge_scores().to_series().dropna()
        assert len(kept) == found.edge_mask.count_nonzero()
        assert (kept == scores.to_series()[kept.index]).all()


def test_a_readout_explains_only_its_own_complex():
    model, x = kp.SimplexReadout(KITE, 1, 4, 1, body=kp.SAN(2, 4)), torch.randn(3, 4, 2)
    explainer = kp.Explainer(model, explain.GNNExplainer(2), "model", CONFIG, "object", "object")
    for form in both_forms(x):
        assert explainer(form).edge_scores().shape == (3, 23)
    other = kp.lift([("a", "b", "c"), ("b", "d")]).to_data(1, x)
    for call in (explainer, lambda data: kp.node_attributions(model, data)):
        with pytest.raises(kp.AlignmentError, match="another than the model"):
            call(other)


def test_attention_explainer():
    model, x = Net(), torch.randn(3, 4, 2)
    explainer = kp.Explainer(model, explain.AttentionExplainer(), "model", CONFIG, None, "object")
    weights = model.san(KITE.to_data(1, x), need_weights=True)[1]
    for form in both_forms(x):
        expected = torch.cat(weights, dim=2).amax(dim=2).flatten()
        torch.testing.assert_close(explainer(form).edge_mask, expected)


def test_a_simplex_is_explained_as_far_as_the_layer_reaches():
    data = kp.lift(nx.path_graph(9)).to_data(0, torch.randn(9, 1))
    model, config = kp.SAN(1, 1, hops=3, harmonic_steps=None), CONFIG | {"task_level": "node"}
    explainer = kp.Explainer(model, explain.AttentionExplainer(), "model", config, None, "object")
    scores = explainer(data, index=0).edge_scores()
    assert (
        scores.sel(source="3", target="2").item() > 0 == scores.sel(source="5", target="4").item()
    )
    with pytest.raises(kp.Kpnn2Error, match="whole Data"):
        explainer(data.x, data.edge_index)


@pytest.mark.filterwarnings("ignore:Input Tensor")
def test_captum_and_pg_explainers():
    pytest.importorskip("captum")
    model, (shared, batch) = Net(), both_forms(torch.randn(3, 4, 2))
    saliency = explain.CaptumExplainer("Saliency")
    explainer = kp.Explainer(model, saliency, "model", CONFIG, "attributes", "object")
    scores = explainer(batch).edge_scores()
    np.testing.assert_allclose(explainer(shared).edge_scores(), scores, atol=1e-6)
    assert scores.min() > 0
    explainer = kp.Explainer(model, explain.PGExplainer(1), "phenomenon", CONFIG, None, "object")
    explainer.fit(batch, target=(y := torch.randn(3, 1)))
    assert explainer(batch, target=y).edge_scores().shape == scores.shape

"""kpnn2's programs run here, and with weights copied by name give its numbers."""

import dataclasses

import pandas as pd
import pytest
import torch
from support import LoopNet, prior, random_dag
from torch import nn

import kpnn2_pyg as kp


@pytest.mark.parametrize("seed", range(8))
def test_specs_agree(kpnn2, seed):
    edges, options = random_dag(seed)
    ours, theirs = kp.parse_layered(edges, **options), kpnn2.parse_layered(edges, **options)
    for field in ("layer_nodes", "layer_dims", "layer_widths", "hidden_nodes", "output_nodes"):
        assert getattr(ours, field) == getattr(theirs, field)
    assert [h.source_layers for h in ours.hops] == [h.source_layers for h in theirs.hops]
    assert set(map(dataclasses.astuple, ours.skips)) == set(map(dataclasses.astuple, theirs.skips))
    flat = [lib.parse_adjacency(edges, widths=options["widths"]) for lib in (kp, kpnn2)]
    assert torch.equal(flat[0].to_mask(), flat[1].to_mask())
    for mine, other in [(ours, theirs), flat]:
        assert mine.to_dict() == other.to_dict()
        assert type(mine).from_dict(other.to_dict()) == mine
        pd.testing.assert_frame_equal(mine.node_table(), other.node_table(), check_index_type=False)
        pd.testing.assert_frame_equal(mine.to_edgelist(), other.to_edgelist(), check_dtype=False)


@pytest.mark.parametrize("build", [kp.HopStack, LoopNet])
@pytest.mark.parametrize("seed", range(8))
def test_outputs_and_gradients_agree(kpnn2, seed, build):
    edges, options = random_dag(seed)
    ours = build(kp.parse_layered(edges, **options))
    theirs = LoopNet(kpnn2.parse_layered(edges, **options), kpnn2)
    layers = ours.hops if build is kp.HopStack else ours.lins
    pairs = list(edges.itertuples(index=False))

    def by_name(spec, layers, read):
        places = (spec.edge_location(*pair) for pair in pairs)
        weights = [read(layers[hop].weight)[list(slots)] for hop, slots in places]
        return weights + [read(layer.bias) for layer in layers]

    for pair in pairs:
        (hop, slots), (_, source) = ours.spec.edge_location(*pair), theirs.spec.edge_location(*pair)
        layers[hop].weight.data[list(slots)] = theirs.lins[hop].weight.data[list(source)]
        layers[hop].bias.data = theirs.lins[hop].bias.data.clone()
    x = torch.randn(33, len(ours.spec.input_nodes))
    results = []
    for model, parts in [(ours, layers), (theirs, theirs.lins)]:
        leaf = x.clone().requires_grad_()
        out = model(leaf)
        out.square().sum().backward()
        results.append([out, leaf.grad, *by_name(model.spec, parts, lambda p: p.grad)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_loop_over_hops_trains_and_refuses_a_rewired_prior():
    import kpnn2_pyg as kpnn2

    class Network(nn.Module):
        def __init__(self, spec: kpnn2.LayeredSpec):
            super().__init__()
            self.spec, self.lins = spec, nn.ModuleList()
            for hop in spec.hops:
                self.lins.append(kpnn2.PackedLinear.from_hop(hop, identity=spec.fingerprint))

        def forward(self, x):
            saved = {0: x}
            for number, hop in enumerate(self.spec.hops):
                out = self.lins[number](kpnn2.gather_hop_inputs(saved, hop))
                saved[hop.target_layer] = out.relu()
            return out

    model = Network(kpnn2.parse_layered(prior("a>P b>P c>Q P>Y Q>Y a>Y")))
    x = torch.randn(64, 3)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(100):
        optimizer.zero_grad()
        loss = (model(x)[:, 0] - 2 * x[:, 0]).square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 0.05
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), model(x))
    rewired = Network(kpnn2.parse_layered(prior("a>P b>Q c>Q P>Y Q>Y a>Y")))
    with pytest.raises(kpnn2.Kpnn2Error, match="lins.0"):
        rewired.load_state_dict(model.state_dict())


@pytest.mark.parametrize("seed", range(8))
def test_slots_are_in_the_same_order(kpnn2, seed):
    edges, options = random_dag(seed)
    for parser, given in [
        ("parse_layered", options),
        ("parse_adjacency", {"widths": options["widths"]}),
    ]:
        ours, theirs = (getattr(library, parser)(edges, **given) for library in (kp, kpnn2))
        assert ours.slot_table().values.tolist() == theirs.slot_table().values.tolist()
        for pair in edges.values:
            assert ours.edge_location(*pair) == theirs.edge_location(*pair)
    assert (ours.source_index, ours.target_index) == (theirs.source_index, theirs.target_index)


def test_column_offsets_give_the_right_column_or_raise():
    whole, cut = (kp.parse_layered(prior(f"a>H b>H H>Y b>Y{more}")) for more in (" a>Y", ""))
    assert whole.hops[1].column_offsets == (0, 2)
    with pytest.raises(kp.PriorError, match="hop_units"):
        _ = cut.hops[1].column_offsets


@pytest.mark.parametrize("name", ["label", "unit"])
def test_a_dim_may_be_named_like_one_of_our_coordinates(name):
    spec = kp.parse_layered(prior("a>H H>Y"), widths={"H": 2}, labels={"H": "hub"})
    scores = kp.map_node_attributions(torch.ones(3, 2), spec, 1, dims=[name, "node"])
    assert scores[name].values.tolist() == [0, 1, 2] and set(scores.coords) >= {"label", "unit"}

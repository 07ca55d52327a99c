import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from support import assert_same_function, dense_reference, random_spec, small_spec
from torch_geometric.loader import DataLoader as PlainLoader

import kpnn2_pyg as kp

ASSAYS = ("mutation", "deletion", "gain")


def assays(spec, names=ASSAYS):
    rng, samples = np.random.default_rng(0), [f"s{i}" for i in range(5)]
    shape = len(samples), len(spec.input_nodes)
    return {n: pd.DataFrame(rng.normal(size=shape), samples, spec.input_nodes[::-1]) for n in names}


def mixed_stack(spec, channels=ASSAYS):
    stack = kp.HopStack(spec, channels=channels)
    stack.mix.weight.data.normal_()
    return stack


@pytest.mark.parametrize("seed", range(3))
def test_each_input_sends_its_own_weighted_sum(seed):
    spec = random_spec(seed)
    stack = mixed_stack(spec, 3).double()
    x = torch.randn(2, 9, len(spec.input_nodes), 3, dtype=torch.float64, requires_grad=True)
    expected = dense_reference(stack, torch.einsum("abic,ic->abi", x, stack.mix.weight))
    assert_same_function(stack(x, return_activations=True), expected, [x, *stack.parameters()])


@pytest.mark.parametrize("loader", [kp.DataLoader, PlainLoader])
def test_a_dataset_feeds_it_by_name(loader):
    spec = small_spec()
    tables, stack = assays(spec), mixed_stack(spec)
    dataset, weights = kp.PriorDataset(spec, tables), stack.mix.table()
    sent = sum(tables[name] * weights[name] for name in ASSAYS)[list(spec.input_nodes)]
    expected = dense_reference(stack, torch.tensor(sent.to_numpy(), dtype=torch.float32))[0]
    batch = next(iter(loader(dataset, batch_size=5)))
    torch.testing.assert_close(stack(batch), expected)
    torch.testing.assert_close(stack(batch.x, batch.edge_index), expected)
    torch.testing.assert_close(stack(batch[1]), expected[1:2])

    swapped = kp.PriorDataset(spec, dict(reversed(tables.items())))
    for graph in (swapped[0], next(iter(loader(swapped, batch_size=2)))):
        with pytest.raises(kp.AlignmentError, match="channels are 'gain'"):
            stack(graph)


def test_a_count_takes_any_names_and_one_channel_needs_no_weights():
    spec = small_spec()
    dataset = kp.PriorDataset(spec, assays(spec))
    named = mixed_stack(spec)
    counted = kp.HopStack(spec, channels=3)
    torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(named.parameters()), counted.parameters()
    )
    assert torch.equal(counted(dataset[0]), named(dataset[0]))
    assert kp.HopStack(spec, channels=["rna"]).mix is None


def test_mistakes_are_explained():
    spec = small_spec()
    for x in (torch.ones(4, 2), torch.ones(4, 3, 2), np.ones((4, 2, 3))):
        with pytest.raises(kp.AlignmentError, match=r"\[\.\.\., 2, 3\]"):
            mixed_stack(spec)(x)
    for channels in (0, [], ["a", "a"], "abc", {"a", "b"}, 2.0):
        with pytest.raises(kp.Kpnn2Error, match="`channels`"):
            kp.HopStack(spec, channels=channels)


def test_checkpoints_and_copies_keep_the_channels_in_order(tmp_path):
    spec, path, x = small_spec(), tmp_path / "model.safetensors", torch.randn(4, 2, 3)
    stack, twin = mixed_stack(spec), mixed_stack(spec)
    kp.save_checkpoint(path, stack)
    kp.load_checkpoint(path, twin)
    for other in (twin, copy.deepcopy(stack), pickle.loads(pickle.dumps(stack))):
        assert torch.equal(other(x), stack(x))
    with pytest.raises(kp.CheckpointError, match="checkpoint's channels"):
        kp.load_checkpoint(path, mixed_stack(spec, ASSAYS[::-1]))


def test_attributions_reach_through_the_mix():
    spec = small_spec()
    stack, dataset = mixed_stack(spec), kp.PriorDataset(spec, assays(spec))
    scores = kp.node_attributions(stack, dataset, method="knockout", target="Y")
    batch = next(iter(kp.DataLoader(dataset, batch_size=5)))
    change = (stack(batch) - stack(batch, knockout=["z"]))[:, spec.output_nodes.index("Y")]
    np.testing.assert_allclose(scores.sel(node="z"), change.detach(), atol=1e-6)


def test_explaining_swapped_channels_is_refused():
    spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
    table = pd.DataFrame({"a": [1.0], "b": [2.0]})
    swapped = kp.PriorDataset(spec, {"protein": table, "rna": 2 * table})
    with pytest.raises(kp.AlignmentError, match="channels"):
        kp.node_attributions(kp.HopStack(spec, channels=["rna", "protein"]), swapped)


def test_channel_weights_transfer_by_name():
    old, new = (
        kp.HopStack(
            kp.parse_layered(pd.DataFrame({"source": genes, "target": "Y"})), channels=kinds
        )
        for genes, kinds in [(["b", "c"], ["rna", "protein"]), (["a", "b"], ["protein", "rna"])]
    )
    torch.nn.init.normal_(old.mix.weight)
    fresh = new.mix.table().loc["a"]
    assert kp.transfer_weights(old, new).untouched == ()
    assert new.mix.table().loc["b"].to_dict() == old.mix.table().loc["b"].to_dict()
    assert new.mix.table().loc["a"].equals(fresh)

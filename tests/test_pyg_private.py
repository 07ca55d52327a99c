"""The private parts of PyG and PyTorch that pyg_private relies on still behave as it expects."""

import re
from pathlib import Path

import pytest
import torch
from support import small_spec
from torch._subclasses import FakeTensorMode
from torch_geometric.data import Batch, Data
from torch_geometric.explain import Explanation
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import MessagePassing, TransformerConv

import kpnn2_pyg as kp
from kpnn2_pyg import pyg_private

EDGES = torch.tensor([[0, 1], [1, 1]])


@pytest.mark.parametrize("sigmoid", [True, False])
def test_masks_arrive_without_becoming_parameters_or_changing_propagate(sigmoid):
    layer, mask = kp.PackedLinear([0], [0], 1, 1), torch.nn.Parameter(torch.zeros(2))
    set_masks(layer, mask, EDGES, apply_sigmoid=sigmoid)
    assert pyg_private.edge_mask(layer).tolist() == [0.5 * sigmoid] * 2
    assert layer.explain and "propagate" not in vars(layer)
    assert len(list(layer.parameters())) == 2
    clear_masks(layer)
    assert not pyg_private.has_edge_mask(layer)


def test_the_untemplated_propagate_gives_the_same_numbers_while_explaining():
    layer, x = kp.PackedLinear([0, 2], [0, 0], 1, 3), torch.randn(3, 3)
    expected = layer(x)
    layer.explain = True
    layer.propagate = type(layer)._orig_propagate.__get__(layer)
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("when", ["forward_pre", "forward"])
@pytest.mark.parametrize(
    "step", ["", "propagate_", "message_", "aggregate_", "message_and_aggregate_"]
)
def test_every_hook_is_noticed(step, when):
    stack, x = kp.HopStack(small_spec()), torch.ones(2)
    layer = stack.hops[0]
    with getattr(layer, f"register_{step}{when}_hook")(print):
        assert stack.path(x).name == "modules"
        assert pyg_private.are_messages_hooked(layer) == (step in ("message_", "aggregate_"))
    assert stack.path(x).name == "fused"


def test_a_layer_has_every_attribute_of_pygs_own():
    assert set(vars(MessagePassing(aggr=None))) <= set(vars(kp.PackedLinear([0], [0], 1, 1)))


def test_stored_attention():
    conv, seen = TransformerConv(1, 1), []
    conv.register_message_forward_hook(lambda m, *_: seen.append(pyg_private.stored_attention(m)))
    conv(torch.ones(2, 1), EDGES)
    assert seen[0].flatten().tolist() == [0.5, 0.5]


def test_model_arguments():
    explanation = Explanation()
    pyg_private.set_model_arguments(explanation, ["feed"])
    assert explanation._model_args == ["feed"] and "_model_args" not in explanation.to_dict()


def test_an_assembled_batch_comes_apart():
    stock = Batch.from_data_list([Data(torch.randn(2, 1), EDGES) for _ in range(3)])
    ours = pyg_private.assemble_batch(stock.to_dict(), stock._slice_dict, stock._inc_dict, 3)
    torch.testing.assert_close(ours[2].to_dict(), stock[2].to_dict())


def test_the_modes_of_pytorch_are_noticed():
    seen = []
    torch.vmap(lambda x: seen.append(pyg_private.is_transformed()) or x)(torch.ones(1))
    with FakeTensorMode():
        seen.append(pyg_private.is_faking())
    assert seen == [True, True] and not (pyg_private.is_transformed() or pyg_private.is_faking())


def test_wrappers_are_removed():
    layer = torch.nn.Identity()
    wrapped = torch.compile(torch.nn.DataParallel(layer), backend="eager")
    assert pyg_private.unwrapped(wrapped) is layer


def test_no_other_module_uses_them():
    private = re.compile(r"\._(edge_mask|loop_mask|apply_sigmoid|slice_dict|inc_dict|num_graphs)\b")
    users = [
        p.name for p in Path(kp.__file__).parent.rglob("*.py") if private.search(p.read_text())
    ]
    assert users == ["pyg_private.py"]

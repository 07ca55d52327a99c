"""What newcomers try first either works or says what to do."""

import pandas as pd
import pytest
import torch

import kpnn2_pyg as kp

EDGES = pd.DataFrame({"source": ["a", "b", "P"], "target": ["P", "P", "Y"]})
EDGES.attrs["labels"] = {"P": "Growth"}
SPEC = kp.parse_layered(EDGES)
TABLE = pd.DataFrame({"b": [1.0, 2, 3, 4, 5, 6], "a": [0.0, 1, 0, 1, 0, 2]}, list("stuvwx"))


def batch(spec=SPEC):
    return next(iter(kp.DataLoader(kp.PriorDataset(spec, TABLE), len(TABLE))))


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: kp.parse_layered(kp.prune(EDGES)), "Unpack"),
        (lambda: kp.HopStack(EDGES), "parse_layered"),
        (lambda: kp.HopStack(kp.parse_adjacency(EDGES)), "SteadyState"),
        (lambda: kp.HopStack(SPEC)(batch().x), "batch whole"),
        (
            lambda: kp.HopStack(SPEC)(batch(kp.parse_layered(EDGES, widths={"P": 2}))),
            "other widths",
        ),
        (lambda: kp.save_checkpoint(kp.HopStack(SPEC), "model"), "path comes first"),
        (lambda: kp.simulate(SPEC, "Growth"), "its ID is 'P'"),
        (lambda: kp.prune(EDGES, outputs=["Growth"]), "its ID is 'P'"),
        (lambda: kp.parse_layered(pd.DataFrame({"source": [1, 2], "target": [2.0, 3.0]})), "2.0"),
    ],
)
def test_the_message_gives_the_fix(call, advice):
    with pytest.raises(kp.Kpnn2Error, match=advice):
        call()


def test_a_baseline_by_name():
    model, means = kp.HopStack(SPEC), TABLE.mean()
    scores = kp.node_attributions(model, TABLE, baseline=means)
    ordered = torch.tensor([means["a"], means["b"]])
    assert scores.equals(kp.node_attributions(model, TABLE, baseline=ordered))
    assert "attribution" in scores.to_dataframe()


def test_a_batch_names_the_observations():
    scores = kp.map_node_attributions(torch.zeros(6, 4), batch(), axis="nodes")
    assert scores.observation.to_numpy().tolist() == list(TABLE.index)


def test_a_predictor_takes_batches_and_is_explained_by_class():
    predictor = kp.fit_predictor(SPEC, TABLE, pd.Series(list("xyzxyz"), TABLE.index), steps=2)
    torch.testing.assert_close(
        predictor(batch()), predictor(torch.tensor(TABLE[["a", "b"]].values.copy()))
    )
    by_name, by_column = (kp.node_attributions(predictor, TABLE, target=t) for t in ("y", 1))
    assert by_name.equals(by_column)

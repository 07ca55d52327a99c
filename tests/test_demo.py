import re

import kpnn2_pyg as kp
from kpnn2_pyg.cli import main


def test_the_example_data():
    edges, (table, cell_types) = kp.datasets.reactome(), kp.datasets.pbmc()
    spec = kp.parse_layered(edges)
    assert (len(edges), len(spec.input_nodes), len(spec.layer_dims)) == (49_384, 11_342, 13)
    assert set(edges.target) <= set(kp.datasets.reactome_labels().index)
    assert (table.shape, cell_types.nunique()) == ((700, 765), 10)
    assert len(kp.prune(edges, inputs=table.columns)[1].kept_inputs) == 505


def test_the_demo(tmp_path, capsys):
    path = tmp_path / "demo.safetensors"
    assert main(["demo", "--checkpoint", str(path)]) == 0
    printed = capsys.readouterr().out
    assert float(re.search(r"Held-out accuracy: ([\d.]+)", printed)[1]) >= 0.78
    assert re.search(r"CD19\+ B\n(    .*\n)*?    .*BCR", printed)
    assert len(kp.load_spec(path).input_nodes) == 505

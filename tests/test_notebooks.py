"""The notebooks run, and are committed with clean outputs."""

import json
import re
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
MACHINE_PATH = re.compile(
    r"(?<![\w/.])/(?:home|Users|root|tmp|work|usr|opt|var|mnt)/|site-packages|\b[A-Z]:\\"
)

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def texts(cell):
    """A cell's source and all its outputs but bitmaps."""
    yield cell["source"]
    for output in cell.get("outputs", []):
        yield output.get("text", "")
        yield from (data for kind, data in output.get("data", {}).items() if kind != "image/png")


@each_notebook
def test_committed_with_clean_outputs(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    outputs = [output for cell in code for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert any(kind.startswith("image/") for output in outputs for kind in output.get("data", {}))
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
    text = "\n".join("".join(part) for cell in cells for part in texts(cell))
    assert MACHINE_PATH.findall(text) == []


@pytest.mark.notebooks
@each_notebook
def test_runs(path, tmp_path, request):
    # These come with the extra `notebooks`, which the other tests do without.
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    if any("KPNN2_PYG_DATA" in cell.source for cell in code):
        request.getfixturevalue("real")
    for cell in code:
        cell.execution_count = None
    nbclient.execute(notebook, cwd=tmp_path, timeout=900)
    assert all(cell.execution_count for cell in code)

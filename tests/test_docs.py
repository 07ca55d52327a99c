"""The examples in the README, the docs and the docstrings run."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pandas as pd
import pytest
import torch

import kpnn2_pyg as kp

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    exec(compile("\n".join(BLOCK.findall(page.read_text())), page.name, "exec"), namespace)
    assert namespace["kp"] is kp


def test_docstrings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    modules = pkgutil.walk_packages(kp.__path__, "kpnn2_pyg.")
    names = {"kp": kp, "pd": pd, "torch": torch}
    results = [doctest.testmod(importlib.import_module(m.name), extraglobs=names) for m in modules]
    assert sum(result.failed for result in results) == 0 < sum(r.attempted for r in results)

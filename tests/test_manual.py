"""The API page is complete, and links within the project lead somewhere."""

import inspect
import json
import re
from pathlib import Path
from urllib.parse import unquote

import pytest

import kpnn2_pyg as kp

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("notebooks/*.ipynb")),
]
API = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
# A table row that starts with a public name: the name, its arguments and the rest.
ENTRIES = re.findall(r"^\| `kp\.([\w.]+)(?:\((.*?)\))?` \|(.*)", API, re.MULTILINE)


def prose(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    return re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_api_page_lists_exactly_the_public_names():
    public = [*kp.__all__, *(f"datasets.{name}" for name in kp.datasets.__all__)]
    assert sorted(name for name, _, _ in ENTRIES) == sorted(public)
    assert [name for name, _, rest in ENTRIES if "](" not in rest] == []


def test_api_page_gives_the_real_arguments():
    """They are in order, and complete unless they end in dots."""
    for name, arguments, _ in ENTRIES:
        if not arguments:
            continue
        shown = [a.split("=")[0].lstrip("*") for a in arguments.split(", ") if a != "*"]
        real = list(inspect.signature(getattr(kp, name)).parameters)
        if shown[-1] == "...":
            shown.pop()
            real = [parameter for parameter in real if parameter in shown]
        assert shown == real, name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for link in re.findall(r"(?:\]\(|src=\")(?!\w+:)([^)\s\"]+)", text):
        file, _, anchor = unquote(link).partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []

"""Every public name describes its arguments and its result, and has an example."""

import inspect
import re

import pytest

import kpnn2_pyg as kp

PUBLIC = {name: getattr(kp, name) for name in kp.__all__} | {
    f"datasets.{name}": getattr(kp.datasets, name) for name in kp.datasets.__all__
}
CALLABLES = {name: value for name, value in PUBLIC.items() if callable(value)}


def sections(value):
    """The numpydoc sections of an object's own docstring, by title."""
    _, *parts = re.split(r"^(\w+)\n-{3,}\n", inspect.cleandoc(value.__doc__ or ""), flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def described(section):
    """The names in the entries of a section that have indented text beneath them."""
    entries = re.findall(r"^(\S[^:\n]*).*\n +\S", section, re.MULTILINE)
    return {name.strip(" *") for entry in entries for name in entry.split(",")}


@pytest.mark.parametrize("name", CALLABLES)
def test_docstring_is_complete(name):
    value = CALLABLES[name]
    found, signature = sections(value), inspect.signature(value)
    if inspect.isclass(value) and issubclass(value, kp.Kpnn2Error):
        found["Parameters"] = sections(kp.Kpnn2Error)["Parameters"]  # They share its constructor.
    known = described(found.get("Parameters", "") + found.get("Attributes", ""))
    lacking = [argument for argument in signature.parameters if argument not in known]
    has_result = inspect.isfunction(value) and signature.return_annotation not in (None, "None")
    if has_result and not found.get("Returns", "").strip():
        lacking.append("Returns")
    if ">>>" not in found.get("Examples", ""):
        lacking.append("Examples")
    assert lacking == []

"""What ``torch.load(weights_only=True)`` may call to rebuild a spec, a hop or a complex.

Stored objects call these functions by name, so they cannot move. They are declared safe as soon as
PyTorch is imported, so this module imports nothing heavy. Like `pickle` itself, it finds a class by
its name when a file asks for it.
"""

from importlib import import_module
from typing import Any

from kpnn2_pyg.registry import NameRegistry


def _public(name: str) -> Any:
    return getattr(import_module("kpnn2_pyg"), name)


def restore_spec(
    registry: NameRegistry, columns: list[dict[str, Any]], labels: dict[str, str]
) -> object:
    """``columns`` has what `stored_column` gave for each edge attribute."""
    kind = _public("LayeredSpec" if registry.layout == "layered" else "AdjacencySpec")
    return kind.from_columns(registry, columns, labels)


def restore_hop(spec: Any, target_layer: int) -> object:
    return spec.hops[target_layer - 1]


def restore_complex(payload: dict[str, Any]) -> object:
    return _public("NamedComplex").from_dict(payload)

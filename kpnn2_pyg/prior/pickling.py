"""What ``torch.load(weights_only=True)`` may call to rebuild a spec, a hop or a complex.

Stored objects call these functions by name, so they cannot move. They are declared safe as soon as
PyTorch is imported, so this module imports nothing heavy until they are called.
"""

from importlib import import_module
from typing import Any


def _public(name: str) -> Any:
    return getattr(import_module("kpnn2_pyg"), name)


def stored_column(column: Any) -> dict[str, Any]:
    """An edge attribute in plain values, as far as its type allows."""
    import pandas as pd

    if isinstance(column.dtype, pd.CategoricalDtype):
        levels = stored_column(column.cat.categories.to_series(name=column.name))
        return {**levels, "codes": column.cat.codes.tolist(), "ordered": column.cat.ordered}
    is_time = column.dtype.kind in "mM"
    values = [
        None if value is pd.NA or value is pd.NaT else str(value) if is_time else _builtin(value)
        for value in column.tolist()
    ]
    return {"name": _builtin(column.name), "dtype": str(column.dtype), "values": values}


def _builtin(value: Any) -> Any:
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    return value.item() if is_scalar else value


def _restored_column(stored: dict[str, Any]) -> Any:
    import pandas as pd

    values = pd.Series(stored["values"], dtype=object).astype(stored["dtype"])
    if "codes" not in stored:
        return values
    return pd.Series(pd.Categorical.from_codes(stored["codes"], values, stored["ordered"]))


def restore_spec(registry: Any, columns: list[dict[str, Any]], labels: dict[str, str]) -> Any:
    """``columns`` has what `stored_column` gave for each edge attribute."""
    import pandas as pd

    from kpnn2_pyg.prior.edgelist.display_labels import with_labels

    attributes = pd.DataFrame(
        {stored["name"]: _restored_column(stored) for stored in columns},
        pd.RangeIndex(registry.num_edges),
    )
    kind = _public("LayeredSpec" if registry.layout == "layered" else "AdjacencySpec")
    return kind(registry, with_labels(attributes, labels, registry.names))


def restore_hop(spec: Any, target_layer: int) -> Any:
    return spec.hops[target_layer - 1]


def restore_complex(payload: dict[str, Any]) -> Any:
    return _public("NamedComplex").from_dict(payload)

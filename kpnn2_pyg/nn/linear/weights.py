"""A model's trained weights, by name."""

from collections.abc import Iterator

import pandas as pd
import torch
from torch import nn

from kpnn2_pyg.arguments import require
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.nn.base.constraints import evaluating
from kpnn2_pyg.nn.linear.sparse import SparseLinear
from kpnn2_pyg.prior.slots import Slots


def named_layers(model: nn.Module) -> Iterator[tuple[str, SparseLinear, Slots]]:
    """The linear layers of ``model`` that were built from a spec. There must be one."""
    found = False
    for name, layer in require(model, nn.Module, "model").named_modules():
        if isinstance(layer, SparseLinear) and layer.slots is not None:
            found = True
            yield name, layer, layer.slots
    if not found:
        raise Kpnn2Error(
            "The model has no layer that knows its prior. Build layers with HopStack, from_hop or "
            "from_adjacency, and hold them in attributes or an nn.ModuleList."
        )


@torch.no_grad()
def live_weights(layer: SparseLinear) -> torch.Tensor:
    """The effective weight of each slot."""
    with evaluating(layer):
        return layer.slot_values(layer.effective_weight().detach())


def weight_table(model: nn.Module) -> pd.DataFrame:
    """One row per weight of every named layer in ``model``.

    Parameters
    ----------
    model
        Any module that holds layers built from a spec.

    Returns
    -------
    DataFrame
        Columns: ``source``, ``target``; ``source_unit``, ``target_unit`` (within a wide node);
        ``weight`` (as it acts, after constraint and sign); ``module`` (the layer's name in the
        model); ``source_label``, ``target_label`` (if the prior has labels).

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
    >>> kp.weight_table(kp.HopStack(spec)).source.tolist()
    ['a', 'b']
    """
    tables = []
    for name, layer, slots in named_layers(model):
        registry = slots.spec.registry
        sources, targets = layer.slot_columns()
        source_nodes, source_units = registry.owners(slots.source_axis[sources])
        target_nodes, target_units = registry.owners(slots.target_axis[targets])
        weights = live_weights(layer).cpu()
        columns = {
            "source": registry.names_at(source_nodes),
            "target": registry.names_at(target_nodes),
            "source_unit": source_units,
            "target_unit": target_units,
            "weight": weights.to(torch.promote_types(weights.dtype, torch.float32)).numpy(),
            "module": name,
        }
        if (labels := slots.spec.label_array) is not None:
            columns.update(source_label=labels[source_nodes], target_label=labels[target_nodes])
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)

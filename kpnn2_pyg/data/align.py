"""Finding a prior's inputs among a table's columns."""

from collections.abc import Iterable

import numpy as np

from kpnn2_pyg.arguments import name_list, repeated
from kpnn2_pyg.errors import AlignmentError, Message, advice, preview
from kpnn2_pyg.prior.edgelist.mismatch import Mismatch
from kpnn2_pyg.prior.spec import Spec, registry_of
from kpnn2_pyg.registry import Indices, NameRegistry


def align_inputs(names: Iterable[object], spec: Spec | NameRegistry) -> Indices:
    """The position in ``names`` of each of ``spec.input_nodes``, for ``X[:, index]``.

    Unrelated names are ignored. Repeated names, missing inputs, and names of nodes that the model
    computes are errors.

    Parameters
    ----------
    names
        The names of the data's columns, such as ``table.columns`` or ``adata.var_names``.
    spec
        The parsed prior, or its registry.

    Returns
    -------
    ndarray
        For each input of the prior, its position in ``names``.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
    >>> kp.align_inputs(["b", "other", "a"], spec)
    array([2, 0])
    """
    registry = registry_of(spec)
    listed = name_list(names, "names")
    if len(registry.inputs) == 0:
        raise AlignmentError("The prior has no inputs. Name them: parse_adjacency(..., inputs=).")
    nodes = registry.find(listed)
    columns = np.full(registry.num_nodes + 1, -1)
    columns[nodes] = np.arange(len(listed))
    index = columns[registry.inputs]
    # If each input is there and no further name is a node's, only unrelated names can repeat.
    is_exact = np.count_nonzero(index >= 0) == len(index) == np.count_nonzero(nodes >= 0)
    if is_exact and (len(listed) == len(index) or len(set(listed)) == len(listed)):
        return index
    columns[registry.inputs] = -1
    faults, offenders = [], []
    if twice := repeated(listed):
        offenders += twice
        faults.append(f"The data repeat {preview(twice)}: keep one column for each name.")
    if missing := registry.names_at(registry.inputs[index < 0]).tolist():
        offenders += missing
        unused = [listed[i] for i in np.flatnonzero(~np.isin(nodes, registry.inputs))]
        sinks = registry.names_at(registry.outputs)
        hints = Mismatch(missing, unused, len(index) - len(missing), sinks).hints
        seen = hints[0] if hints else f"Their own names are {preview(listed) or 'none'}."
        faults.append(
            f"The data lack {len(missing):,} of the prior's {len(index):,} inputs: "
            f"{preview(missing)}. "
            + seen
            + " If they were not measured, cut the prior with prune(edges, inputs=names)."
        )
    if computed := registry.names_at(np.flatnonzero(columns[:-1] >= 0)).tolist():
        offenders += computed
        faults.append(
            f"The model computes {preview(computed)}, so data under those names would never be "
            + advice("read: drop those columns, or rename the nodes, as <separate_nodes> does.")
        )
    raise AlignmentError(Message(" ").join(faults), offenders)

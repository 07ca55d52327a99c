"""Moving activations between layers and a hop's source axis."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from kpnn2_pyg.arguments import require
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.kernels.columns import join_columns, spread_columns
from kpnn2_pyg.prior.hop import Hop, Route
from kpnn2_pyg.prior.layered import LayeredSpec


def gather_hop_inputs(saved: Mapping[int, Tensor], hop: Hop) -> Tensor:
    """Collect what a hop reads from the layers beneath it, skip edges included.

    Parameters
    ----------
    saved
        From a layer's number to its values ``[..., units]``. Layer 0 is the input.
    hop
        One of ``spec.hops``.

    Returns
    -------
    Tensor
        ``[..., hop.in_features]``. If the hop reads one layer and all of it, that very tensor.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "H", "b"], "target": ["H", "Y", "Y"]})
    >>> spec = kp.parse_layered(edges)
    >>> saved = {0: torch.tensor([1.0, 2.0]), 1: torch.tensor([3.0])}
    >>> kp.gather_hop_inputs(saved, spec.hops[1]).tolist()
    [2.0, 3.0]
    """
    return gather(saved, require(hop, Hop, "hop").routes)


def gather_outputs(saved: Mapping[int, Tensor], spec: LayeredSpec) -> Tensor:
    """The units of ``spec.output_nodes``, whichever layers they are in.

    Parameters
    ----------
    saved
        From a layer's number to its values ``[..., units]``. Layer 0 is the input.
    spec
        From `parse_layered`.

    Returns
    -------
    Tensor
        ``[..., output units]``, in the order of ``spec.output_nodes``.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
    >>> kp.gather_outputs({0: torch.zeros(2), 1: torch.ones(1)}, spec).tolist()
    [1.0]
    """
    return gather(saved, require(spec, LayeredSpec, "spec").output_routes)


def scatter_hop_outputs(tensor: Tensor, hop: Hop) -> dict[int, Tensor]:
    """Cut a tensor on a hop's source axis into one per source layer.

    Parameters
    ----------
    tensor
        ``[..., hop.in_features]``, as the hop's transposed layer gives it.
    hop
        One of ``spec.hops``.

    Returns
    -------
    dict
        From a layer's number to a tensor of that layer's full width. Units that the hop does not
        read are 0. A decoder adds the pieces that land on one layer.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "H", "b"], "target": ["H", "Y", "Y"]})
    >>> spec = kp.parse_layered(edges)
    >>> kp.scatter_hop_outputs(torch.tensor([2.0, 3.0]), spec.hops[1])[0].tolist()
    [0.0, 2.0]
    """
    routes = require(hop, Hop, "hop").routes
    if require(tensor, Tensor, "tensor").dim() == 0 or tensor.shape[-1] != hop.in_features:
        raise Kpnn2Error(
            f"Expected a tensor [..., {hop.in_features}] on the hop's source axis, as from its "
            f"transposed layer, not {list(tensor.shape)}."
        )
    pieces = tensor.split(list(hop.source_dims), dim=-1) if len(routes) > 1 else [tensor]
    return {
        route.layer: spread_columns(piece, route.columns, route.width)
        for route, piece in zip(routes, pieces, strict=True)
    }


def gather(saved: Mapping[int, Tensor], routes: Sequence[Route]) -> Tensor:
    if type(saved) is not dict and not isinstance(saved, Mapping):
        raise Kpnn2Error(
            f"`saved` must be a dict from layer number to tensor, not {type(saved).__name__}."
        )
    layer, width, columns = routes[0]
    first = _saved_layer(saved, layer, width)
    if len(routes) == 1 and columns is None:
        return first
    layers, kind = [first], (first.shape[:-1], first.dtype, first.device)
    for layer, width, _ in routes[1:]:
        tensor = _saved_layer(saved, layer, width)
        if (other := (tensor.shape[:-1], tensor.dtype, tensor.device)) != kind:
            raise Kpnn2Error(
                f"saved[{layer}] has leading shape, dtype and device {other}, but "
                f"saved[{routes[0].layer}] has {kind}. Make them alike.",
                [layer],
            )
        layers.append(tensor)
    return join_columns(layers, [route.columns for route in routes])


def _saved_layer(saved: Mapping[int, Tensor], layer: int, width: int) -> Tensor:
    tensor = saved.get(layer)
    if not isinstance(tensor, Tensor):
        raise Kpnn2Error(
            f"`saved` has no tensor for layer {layer}. Keep every layer, starting with "
            "saved = {0: x}: skip edges read earlier ones.",
            [layer],
        )
    shape = tensor.shape
    if not shape or shape[-1] != width:
        raise Kpnn2Error(
            f"saved[{layer}] must be [..., {width}], the whole of layer {layer}, not "
            f"{list(shape)}. spec.hops[i] gives layer i + 1.",
            [layer],
        )
    return tensor

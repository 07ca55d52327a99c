"""The four projections of an attention layer. They cost more than the attention itself.

Plain projections skip the queries without a source. One that is hooked or replaced is called as a
module, on every token.
"""

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kpnn2_pyg.kernels.columns import take
from kpnn2_pyg.kernels.resident import resident
from kpnn2_pyg.nn.attention.messages import AttentionMessages
from kpnn2_pyg.pyg_private import is_every_module_hooked, is_hooked


def any_parameter(layer: AttentionMessages) -> Tensor:
    """A tensor of the layer's dtype, on its device."""
    projection = layer._modules["out_proj"]
    weight = projection._parameters.get("weight")
    return next(projection.parameters()) if weight is None else weight


def project_in(layer: AttentionMessages, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Scaled live queries, keys and values as ``[tokens, samples, heads, channels]``."""
    dtype, live = any_parameter(layer).dtype, layer.live
    q_proj, k_proj, v_proj = (layer._modules[f"{x}_proj"] for x in "qkv")
    if _is_plain(q_proj):
        query = q_proj(take(query, 1, live).to(dtype))
    else:
        query = take(q_proj(query.to(dtype)), 1, live)
    key, value = k_proj(key.to(dtype)), v_proj(value.to(dtype))
    if dtype.itemsize < 4:
        query, key, value = query.float(), key.float(), value.float()
    heads, tokens = (layer.num_heads, layer.head_dim), (query * layer.head_dim**-0.5, key, value)
    return [torch.unflatten(x, 2, heads).transpose(0, 1) for x in tokens]


def project_out(layer: AttentionMessages, mixed: Tensor) -> Tensor:
    """From the heads of the live queries to ``[samples, queries, embed]``."""
    mixed = mixed.transpose(0, 1).flatten(2).to(any_parameter(layer).dtype)
    projection = layer._modules["out_proj"]
    if layer.live is None:
        return projection(mixed)
    live = resident(layer.live, mixed.device)
    shape = mixed.shape[0], layer.query_features, layer.embed_dim
    if not _is_plain(projection):
        return projection(mixed.new_zeros(shape).index_add(1, live, mixed))
    if (bias := projection.bias) is None:
        bias = mixed.new_zeros(())
    return bias.expand(shape).index_add(1, live, nn.functional.linear(mixed, projection.weight))


def _is_plain(projection: nn.Module) -> bool:
    if type(projection) is not nn.Linear or is_hooked(projection):
        return False
    return is_compiling() or not is_every_module_hooked()

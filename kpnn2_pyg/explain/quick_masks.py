"""``GNNExplainer`` without the cost of its penalty, which on a large prior exceeds the model's."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.explain import GNNExplainer

from kpnn2_pyg.pyg_private import is_hooked


class _QuickExplainer(GNNExplainer):
    def _add_mask_regularization(
        self, loss: Tensor, mask: Tensor, hard: Tensor, size: float, reduction: str, entropy: float
    ) -> Tensor:
        """A term with the penalty's gradient; nothing reads its value.

        The slope of the entropy at ``sigmoid(mask)`` is ``-mask``.
        """
        with torch.no_grad():
            count, share = hard.count_nonzero().clamp(min=1).to(mask.dtype), mask.sigmoid()
            slope = (mask * (-entropy / count)).add_(size / count if reduction == "mean" else size)
            slope.mul_(share).mul_(share.neg_().add_(1)).mul_(hard.view(torch.uint8))
        return loss + mask.flatten().dot(slope.flatten())


def quickened(algorithm: Any) -> Any:
    """An algorithm with the same results, up to rounding."""
    if type(algorithm) is not GNNExplainer or is_hooked(algorithm):
        return algorithm
    settings = algorithm.coeffs
    is_usual = (
        settings["EPS"] == GNNExplainer.default_coeffs["EPS"]
        and {settings["edge_reduction"], settings["node_feat_reduction"]} <= {"sum", "mean"}
        and not any(map(callable, vars(algorithm).values()))
    )
    return _QuickExplainer(algorithm.epochs, algorithm.lr, **settings) if is_usual else algorithm

"""PyG's ``Explainer`` for models built on a prior or a complex."""

import warnings
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric import explain
from torch_geometric.explain.algorithm import AttentionExplainer, GraphMaskExplainer, PGExplainer
from torch_geometric.explain.config import ModelMode, ModelTaskLevel
from torch_geometric.nn import MessagePassing

from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.explain.explanation import NamedExplanation
from kpnn2_pyg.explain.masked_model import MaskedModel
from kpnn2_pyg.explain.model_call import (
    ModelCall,
    Samples,
    Target,
    differentiable,
    frozen_for_eval,
    in_order_of,
)
from kpnn2_pyg.explain.quick_masks import quickened
from kpnn2_pyg.nn.rows import NodeRows
from kpnn2_pyg.pyg_private import set_model_arguments
from kpnn2_pyg.simplicial.conv import SANConv


class Explainer(explain.Explainer):
    """PyG's ``Explainer``, with its arguments, that also scores hidden nodes and names results.

    A node's mask scales an input's features, and a hidden node's value where it is computed. The
    algorithm never touches the model itself, which is left as it was found.

    Parameters
    ----------
    model
        Any module whose layers come from one prior, or a `SAN`.
    algorithm
        One of PyG's, such as ``GNNExplainer()``.
    explanation_type
        ``"model"`` explains the prediction, and ``"phenomenon"`` a given ``target``.
    model_config
        A dict or ``ModelConfig`` with ``mode``, ``task_level`` and ``return_type``.
    node_mask_type, edge_mask_type
        ``"object"`` for a mask per node or edge, and None for none. For nodes also ``"attributes"``
        (per channel) and ``"common_attributes"``.
    threshold_config
        How PyG cuts the masks afterwards. By default it does not.

    Examples
    --------
    >>> from torch_geometric.explain import GNNExplainer
    >>> edges = pd.DataFrame({"source": ["a", "b", "H"], "target": ["H", "H", "Y"]})
    >>> config = dict(mode="regression", task_level="graph", return_type="raw")
    >>> model = kp.HopStack(kp.parse_layered(edges))
    >>> explainer = kp.Explainer(model, GNNExplainer(epochs=5), "model", config, "object", "object")
    >>> explainer(torch.randn(20, 2), cohort=True).node_scores().node.values.tolist()
    ['a', 'b', 'H']
    """

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __call__(
        self,
        x: Samples,
        edge_index: Tensor | None = None,
        *,
        target: Target = None,
        index: int | Tensor | None = None,
        cohort: bool = False,
        **arguments: object,
    ) -> NamedExplanation:
        """Explain a matrix, a DataFrame, a ``Data`` or ``Batch``, or ``x`` with ``edge_index``.

        Each sample gets its own masks, or with ``cohort`` all share one. Further keywords go to
        the model.
        """
        if isinstance(self.algorithm, GraphMaskExplainer):
            raise Kpnn2Error("GraphMaskExplainer needs every layer to own every edge. Use another.")
        with frozen_for_eval(self.model):
            call = ModelCall(self.model, x, edge_index, arguments)
            masked = self._masked_model(call, cohort)
            target = self._target(masked, target)
            method = getattr(self.algorithm, "attribution_method_class", type(None)).__name__
            if method == "ShapleyValueSampling" and len(call.features) > 1 and index is None:
                raise Kpnn2Error("Shapley sampling explains one output: pick it with `index=`.")
            inner = explain.Explainer(
                masked,
                quickened(self.algorithm),
                self.explanation_type,
                self.model_config,
                self.node_mask_type,
                self.edge_mask_type,
                self.threshold_config,
            )
            # GNNExplainer keeps these if it fails, and would use them in its next call.
            for name in ("hard_node_mask", "hard_edge_mask"):
                if hasattr(self.algorithm, name):
                    setattr(self.algorithm, name, None)
            found = inner(masked.ones(), masked.graph.edge_index, target=target, index=index)
        return _named(found, masked, cohort)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def fit(
        self, batches: Any, target: Target = None, cohort: bool = False, index: int | None = None
    ) -> list[float]:
        """Train a ``PGExplainer`` on one input or a loader. Returns each epoch's mean loss.

        ``target`` is for one input, and defaults to its ``y``. Node-level tasks need ``index``.
        """
        if not isinstance(self.algorithm, PGExplainer):
            raise Kpnn2Error("Only PGExplainer is trained beforehand; call the explainer directly.")
        is_loader = isinstance(batches, torch.utils.data.DataLoader | list)
        if is_loader and target is not None:
            raise Kpnn2Error("A loader's batches bring their own `y`; leave `target` out.")
        listed = batches if is_loader else [batches]
        with frozen_for_eval(self.model):
            return [
                fmean(self._train(epoch, batch, target, cohort, index) for batch in listed)
                for epoch in range(self.algorithm.epochs)
            ]

    def _train(
        self, epoch: int, batch: Samples, target: Target, cohort: bool, index: int | None
    ) -> float:
        masked = self._masked_model(ModelCall(self.model, batch, None, {}), cohort)
        if target is None and (target := getattr(masked.call.graph, "y", None)) is None:
            raise Kpnn2Error("PGExplainer needs labels: give `target`, or batches that have `y`.")
        target = self._target(masked, target)
        with warnings.catch_warnings():
            # PyG reads its loss with float().
            warnings.filterwarnings("ignore", "Converting a tensor with requires_grad")
            return self.algorithm.train(
                epoch, masked, masked.ones(), masked.graph.edge_index, target=target, index=index
            )

    def get_prediction(
        self, x: Samples, edge_index: Tensor | None = None, **arguments: Any
    ) -> Tensor:
        return self.get_masked_prediction(x, edge_index, **arguments)

    @torch.no_grad()
    def get_masked_prediction(
        self,
        x: Samples,
        edge_index: Tensor | None = None,
        node_mask: Tensor | None = None,
        edge_mask: Tensor | None = None,
        *,
        model_call: ModelCall | None = None,
        cohort: bool = False,
        **arguments: object,
    ) -> Tensor:
        """The output under these masks. PyG's metrics pass an explanation's ``model_call``."""
        with frozen_for_eval(self.model):
            call = model_call or ModelCall(self.model, x, edge_index, arguments)
            masked = MaskedModel(self.model, call, cohort, self.node_mask_type)
            return masked.run(node_mask, edge_mask)

    @torch.no_grad()
    def _target(self, masked: MaskedModel, target: Target) -> Tensor | None:
        """``target`` with a row per row of the output, so that no loss broadcasts."""
        out, samples = masked.run(None, None), len(masked.call.features)
        rows = len(out) if out.dim() else 1
        if self.model_config.task_level == ModelTaskLevel.graph and rows != samples > 1:
            raise Kpnn2Error(
                f"At graph level the model must return a row per sample, not {list(out.shape)} "
                f"for {samples} samples."
            )
        if target is None:
            return None
        if not isinstance(target, Tensor):
            values = np.array(in_order_of(target, masked.call.names))
            if values.dtype.kind not in "biuf":
                raise Kpnn2Error("`target` must hold class codes or values, such as batch.y.")
            target = torch.from_numpy(values)
        regression = self.model_config.mode == ModelMode.regression
        target = differentiable(target.to(out) if regression else target.to(out.device))
        shape = out.shape if regression else (rows,)
        if target.dim() == 0:
            return target.expand(shape)
        if len(target) != rows or (regression and target.numel() != out.numel()):
            raise Kpnn2Error(
                f"`target` has shape {list(target.shape)}; the model's output needs {list(shape)}."
            )
        return target.reshape(shape) if regression else target

    def _masked_model(self, call: ModelCall, cohort: bool) -> MaskedModel:
        masked = MaskedModel(self.model, call, cohort, self.node_mask_type)
        if isinstance(self.algorithm, PGExplainer):
            masked.embeddings = masked.embed()
            self.algorithm.to(masked.embeddings.device)
        if isinstance(self.algorithm, AttentionExplainer):
            masked.reduce = self.algorithm.reduce
        if self.model_config.task_level == ModelTaskLevel.node:
            # PyG cuts a node's explanation to as many hops as there are layers.
            layers = sum(
                module.reach if isinstance(module, SANConv) else isinstance(module, MessagePassing)
                for module in self.model.modules()
            )
            masked.depth = nn.ModuleList(NodeRows(call.registry) for _ in range(layers))
        return masked


def _named(found: explain.Explanation, masked: MaskedModel, cohort: bool) -> NamedExplanation:
    call, graphs = masked.call, masked.graph.graphs
    rows = call.all_rows(call.features)
    nodes = torch.arange(call.registry.num_nodes, device=rows.device)
    object.__setattr__(found, "__class__", NamedExplanation)
    found.x = rows.mean(dim=0) if cohort else rows.flatten(0, 1)
    found.n_id = nodes.repeat(graphs)
    found.batch = torch.arange(graphs, device=rows.device).repeat_interleave(len(nodes))
    found.registry, found.model_call, found.cohort = call.registry, call, cohort
    if call.lifted:
        found.edge_type = masked.graph.from_model(call.graph.edge_type)  # type: ignore[union-attr]
    set_model_arguments(found, ["model_call", "cohort"])
    return found

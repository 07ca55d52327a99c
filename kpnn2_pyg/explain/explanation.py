"""PyG's ``Explanation``, with its masks by name."""

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor
from torch_geometric.explain import Explanation

from kpnn2_pyg.data.axes import edge_labels, labelled
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.explain.naming import name_scored_nodes
from kpnn2_pyg.pyg_private import draw_bars

Texts = list[str] | None


class NamedExplanation(Explanation):
    """What `Explainer` returns. A cohort's scores have no ``observation`` dim.

    Names follow ``n_id``, so they survive ``threshold`` and ``get_explanation_subgraph``; what a
    subgraph has lost is NaN.

    Parameters
    ----------
    x, edge_index, edge_attr, y, pos, time, kwargs
        As for PyG's ``Data``. The explainer sets them, and the masks among ``kwargs``.

    Examples
    --------
    >>> from torch_geometric.explain import DummyExplainer
    >>> edges = pd.DataFrame({"source": ["a", "b", "H"], "target": ["H", "H", "Y"]})
    >>> config = dict(mode="regression", task_level="graph", return_type="raw")
    >>> model = kp.HopStack(kp.parse_layered(edges))
    >>> explainer = kp.Explainer(model, DummyExplainer(), "model", config, "object", "object")
    >>> explainer(torch.randn(4, 2)).edge_scores().sel(source="a", target="H").shape
    (4,)
    """

    def node_scores(self) -> xr.DataArray:
        """``node_mask`` for the input and hidden nodes, summed over channels."""
        mask, registry = self._mask("node_mask"), self.registry
        if len(mask) != len(self.n_id):
            raise Kpnn2Error("This mask is common to all nodes. TensorUse node_mask_type='object'.")
        scores = mask.new_full((len(self._observations()), registry.num_nodes), torch.nan)
        scores[self.batch.cpu(), self.n_id.cpu()] = mask.sum(dim=1)
        return self._finished(name_scored_nodes(scores, self.model_call.spec, self._observations()))

    def edge_scores(self) -> xr.DataArray:
        """``edge_mask`` along ``edge``, which is indexed by ``source`` and ``target``.

        On a complex it is also indexed by ``neighbourhood``.
        """
        mask, registry = self._mask("edge_mask").numpy(), self.registry
        sources, targets = self.n_id[self.edge_index].cpu().numpy()
        types = self.edge_type.cpu().numpy() if self.model_call.lifted else 0
        keys = 2 * (targets * registry.num_nodes + sources) + types
        keys, columns = np.unique(keys, return_inverse=True)
        keys, types = np.divmod(keys, 2)
        places = self.batch[self.edge_index[0]].cpu().numpy(), columns
        scores = np.full((len(self._observations()), len(keys)), np.nan, dtype=mask.dtype)
        scores[places] = 0
        np.add.at(scores, places, mask)
        ends = np.stack(np.divmod(keys, registry.num_nodes)[::-1])
        edges = edge_labels(
            np.array(registry.names, dtype=object), ends, types if self.model_call.lifted else None
        )
        axes = {"observation": self._observations().to_numpy(), "edge": edges}
        about = {}
        if (labels := getattr(self.model_call.spec, "label_array", None)) is not None:
            about = {"source_label": labels[ends[0]], "target_label": labels[ends[1]]}
        return self._finished(labelled(scores, list(axes), axes, **about))

    def visualize_graph(
        self, path: str | None = None, backend: str | None = None, node_labels: Texts = None
    ) -> None:
        """PyG's picture of the edge mask, with the nodes' names unless ``node_labels`` are given.

        ``path`` and ``backend`` are PyG's. Several samples are drawn apart, as ``sample: node``.
        """
        if node_labels is None:
            node_labels = self._shown_names()[self.n_id.cpu().numpy()].tolist()
            if len(samples := self._observations()) > 1:
                samples = samples if samples.is_unique else pd.RangeIndex(len(samples))
                pairs = zip(samples[self.batch.cpu().numpy()], node_labels, strict=True)
                node_labels = [f"{sample}: {node}" for sample, node in pairs]
        super().visualize_graph(path, backend, node_labels)

    def visualize_feature_importance(
        self, path: str | None = None, feat_labels: Texts = None, top_k: int | None = None
    ) -> None:
        """PyG's bars, for the ``top_k`` input nodes by name, summed over samples and channels.

        With ``feat_labels``, or a mask that is common to all nodes, the bars are the channels.
        """
        mask, inputs = self._mask("node_mask"), self.registry.inputs
        if feat_labels is not None or len(mask) != len(self.n_id):
            scores = mask.sum(dim=0)
            labels = list(map(str, range(len(scores)))) if feat_labels is None else feat_labels
        else:
            totals = mask.new_zeros(self.registry.num_nodes)
            scores = totals.index_add(0, self.n_id.cpu(), mask.sum(dim=1))[inputs.tolist()]
            labels = self._shown_names()[inputs].tolist()
        draw_bars(scores, labels, path, top_k)

    def _shown_names(self) -> np.ndarray:
        """Each node's label, or its ID where a label would not tell nodes apart."""
        names = np.array(self.registry.names, dtype=object)
        labels = getattr(self.model_call.spec, "label_array", None)
        labels = names if labels is None else labels
        return np.where(pd.Index(labels).duplicated(keep=False), names, labels)

    def _mask(self, name: str) -> Tensor:
        if self.get(name) is None:
            raise Kpnn2Error(f"There is no {name}. Give the Explainer a `{name}_type`.")
        mask = self[name].detach().cpu()
        return mask.to(torch.promote_types(mask.dtype, torch.float32))

    def _observations(self) -> pd.Index:
        return pd.RangeIndex(1) if self.cohort else self.model_call.observations

    def _finished(self, scores: xr.DataArray) -> xr.DataArray:
        return scores.isel(observation=0, drop=True) if self.cohort else scores

"""Calling any model on any form of input, with its features replaced."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import MethodType
from typing import Any, TypeAlias, TypeVar, get_args

import numpy as np
import pandas as pd
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.data import Subset
from torch_geometric.data import Batch, Data

from kpnn2_pyg.arguments import is_from, require
from kpnn2_pyg.data.align import align_inputs
from kpnn2_pyg.data.dataset import PriorDataset
from kpnn2_pyg.data.loader import DataLoader
from kpnn2_pyg.data.tables import in_sample_order, is_anndata
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, preview
from kpnn2_pyg.graph import check_graph, edge_weight_of, prior_edges, tile_edges
from kpnn2_pyg.nn.base.named import NamedLayer
from kpnn2_pyg.nn.rows import input_rows, node_rows
from kpnn2_pyg.nn.stack.mixing import ChannelMix
from kpnn2_pyg.prior.spec import Spec, registry_of
from kpnn2_pyg.pyg_private import map_tensors, unwrapped
from kpnn2_pyg.simplicial.conv import SANConv

# An AnnData is taken too, but is not imported for its type.
Samples: TypeAlias = Tensor | pd.DataFrame | xr.DataArray | PriorDataset | Subset[Data] | Data
Target: TypeAlias = int | str | Tensor | pd.Series | ArrayLike | None

T = TypeVar("T")
_GRAPH_ARGUMENTS = ("data", "batch", "graph")
_BY_NAME = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
_MODULES = re.compile(r"\w+\.")


class ModelCall:
    """A model's input as ``features`` ``[samples, inputs, channels]``, and the rest of the call.

    How the model is called follows from its ``forward``: ``(x, edge_index)``; ``(data)`` if the
    argument is named or annotated so; otherwise with the matrix ``[samples, inputs]``.
    """

    def __init__(
        self, model: nn.Module, x: Any, edge_index: Tensor | None, arguments: dict[str, object]
    ) -> None:
        # A lifted graph names its own rows, since a SAN serves any complex.
        require(model, nn.Module, "model")
        typed = isinstance(x, Data) and "edge_type" in x and bool(modules_of(model, SANConv))
        self.lifted = typed and check_graph(x)[0].layout == "simplicial"
        self.spec = check_graph(x)[0] if self.lifted else model_spec(model)
        self.registry = registry = registry_of(self.spec)
        self.arguments = map_tensors(Tensor, differentiable, arguments)
        x = as_samples(x, model)
        if isinstance(x, PriorDataset) and len(x):
            x = next(iter(DataLoader(x, len(x), device=next(model.parameters()).device)))
        x, edge_index = differentiable(x), differentiable(edge_index)
        self.graph = x if isinstance(x, Data) else None
        self.edge_weight = edge_weight_of(x, None)
        self.rows, self.edge_index, self.static = None, None, False
        names = getattr(self.graph, "sample_id", None)
        if isinstance(x, pd.DataFrame):
            names, like = x.index, next(model.parameters())
            values = x.iloc[:, align_inputs(x.columns, registry)].to_numpy(np.float64, copy=True)
            x = torch.from_numpy(np.ascontiguousarray(values)).to(like)
        if self.graph is not None or edge_index is not None:
            given = x.x if self.lifted else x
            self.static = isinstance(given, Tensor) and given.dim() == 3
            rows, self.edge_index, _ = node_rows(x, edge_index, registry)
            self.rows = rows.detach()
            self.features = input_rows(self.rows, registry)
            for module in modules_of(model, ChannelMix):
                if len(module.channels) == rows.shape[2]:
                    module.check_channels(x)
        else:
            self.features = _as_features(x, len(registry.inputs))
        names = [names] if isinstance(names, str) else names
        self.names = None if names is None else pd.Index(names)
        self._tiled: Tensor | None = None

    @property
    def observations(self) -> pd.Index:
        """The samples' names, or else their numbers."""
        return pd.RangeIndex(len(self.features)) if self.names is None else self.names

    @property
    def resizable(self) -> bool:
        """Whether the model may be called with another number of samples."""
        return self.rows is None and not self.arguments

    def edges(self, samples: int) -> Tensor:
        """The ``edge_index`` that the model gets."""
        if self.edge_index is not None:
            return self.edge_index
        if self._tiled is None or self._tiled.shape[1] != samples * self.registry.num_edges:
            own = prior_edges(self.registry).to(self.features.device)
            self._tiled = tile_edges(own, self.registry.num_nodes, samples)
        return self._tiled

    def all_rows(self, features: Tensor) -> Tensor:
        """``[samples, nodes, channels]`` with these inputs."""
        shape = len(features), self.registry.num_nodes, features.shape[2]
        rows = features.new_zeros(shape) if self.rows is None else self.rows
        return rows.index_copy(1, torch.tensor(self.registry.inputs, device=rows.device), features)

    def run(self, model: nn.Module, features: Tensor) -> Tensor:
        inner = unwrapped(model)
        first, *others = _parameters(inner)
        others = [o for o in others if o.kind in _BY_NAME and o.name not in self.arguments]
        required = [other.name for other in others if other.default is other.empty]
        is_weighted = self.lifted or self.edge_weight is not None
        takes_graph = _is_graph(first) or (is_weighted and _hands_on_graph(inner, first))
        takes_edges = self.rows is not None and any(o.name == "edge_index" for o in others)
        if not (takes_graph or takes_edges or required or self.lifted):
            out = model(features.squeeze(2), **self.arguments)
        else:
            graph = self._graph(features)
            wanted = [other.name for other in others if other.name != "y" or "y" in required]
            found = {name: graph[name] for name in wanted if name in graph}
            if "batch" in required:
                found.setdefault("batch", torch.zeros_like(graph.n_id))
            if missing := [name for name in required if name not in found]:
                raise Kpnn2Error(
                    f"The model needs {preview(missing)}. Give a Batch or PriorDataset that has "
                    "them, or pass them as keywords. The prior's edges go to `edge_index`.",
                    missing,
                )
            out = model(graph if takes_graph else graph.x, **found, **self.arguments)
        if not isinstance(out, Tensor):
            raise Kpnn2Error(
                f"The model returns {type(out).__name__}. Wrap it in a module that returns the one "
                "tensor to explain."
            )
        return out

    def _graph(self, features: Tensor) -> Data:
        samples, nodes, device = len(features), self.registry.num_nodes, features.device
        graph = copy.copy(self.graph)
        if graph is None:
            graph = Batch(
                n_id=torch.arange(nodes, device=device).repeat(samples),
                batch=torch.arange(samples, device=device).repeat_interleave(nodes),
                ptr=torch.arange(samples + 1, device=device) * nodes,
                registry=[self.registry] * samples,
            )
        rows = self.all_rows(features)
        graph.x, graph.edge_index = rows if self.static else rows.flatten(0, 1), self.edges(samples)
        return graph


def differentiable(given: Any) -> Any:
    """A tensor or graph that autograd can use, also if it was made in inference mode."""
    if isinstance(given, Data):
        tensors = (value for _, value in given if isinstance(value, Tensor))
        return (
            copy.copy(given).apply(differentiable)
            if any(t.is_inference() for t in tensors)
            else given
        )
    if isinstance(given, Tensor) and given.is_inference():
        with torch.inference_mode(False):
            return given.clone()
    return given


def as_samples(x: Any, model: nn.Module) -> Any:
    """A table as a DataFrame or a `PriorDataset`, and a ``Subset`` as a dataset of its own."""
    if isinstance(x, Subset):
        whole = as_samples(x.dataset, model)
        return whole[[int(i) for i in x.indices]] if isinstance(whole, PriorDataset) else x
    if is_anndata(x):
        columns = x[:, align_inputs(x.var_names, model_spec(model))]
        return (columns.to_memory() if x.isbacked else columns).to_df()
    if isinstance(x, dict) or is_from(x, "xarray", "DataArray"):
        return PriorDataset(model_spec(model), x)
    return x


def in_order_of(target: Target, names: pd.Index | None) -> Target:
    """A Series as an array in the order of the samples' ``names``; anything else as it is."""
    if not isinstance(target, pd.Series):
        return target
    fix = "To match by position, pass target.to_numpy()."
    if names is not None:
        return in_sample_order(target, names, "`target`", fix).to_numpy().copy()
    if not target.index.equals(pd.RangeIndex(len(target))):
        raise AlignmentError(
            f"`target` is a Series, so it is matched by name, but the samples have none. {fix}"
        )
    return target.to_numpy().copy()


def model_spec(model: nn.Module) -> Spec:
    layers = modules_of(require(model, nn.Module, "model"), NamedLayer)
    specs = {layer.slots.spec for layer in layers if layer.slots is not None}
    if not specs and modules_of(model, SANConv):
        raise Kpnn2Error(
            "A SAN's rows are named by its graph. Pass the whole Data from cx.to_data(rank, x)."
        )
    if len(specs) != 1:
        raise Kpnn2Error(
            f"Scores are named by one prior, but the model's layers come from {len(specs)}. "
            "Build them from one spec, or explain the submodule that has one."
        )
    return specs.pop()


def modules_of(model: nn.Module, kind: type[T]) -> list[T]:
    return [module for module in model.modules() if isinstance(module, kind)]


@contextmanager
def frozen_for_eval(model: nn.Module) -> Iterator[None]:
    """The model in evaluation mode with frozen parameters, and afterwards as it was."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # This holds each module's mode, and the caches that calls fill, as in GCNConv(cached=True).
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    try:
        model.eval()
        for parameter in trained:
            parameter.requires_grad_(False)
        yield
    finally:
        for module, before in attributes:
            vars(module).update(before)
        for parameter in trained:
            parameter.requires_grad_(True)


@contextmanager
def assigned(target: object, name: str, value: object) -> Iterator[None]:
    """A plain attribute with another value for a while."""
    attributes = vars(target)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def _parameters(model: nn.Module) -> tuple[inspect.Parameter, ...]:
    """Those of ``forward``, without ``self``."""
    if inspect.ismethod(forward := model.forward):
        return _method_parameters(forward.__func__)
    return tuple(inspect.signature(forward).parameters.values())


@lru_cache
def _method_parameters(function: Callable[..., object]) -> tuple[inspect.Parameter, ...]:
    return tuple(inspect.signature(MethodType(function, object())).parameters.values())


def _is_graph(parameter: inspect.Parameter) -> bool:
    """By its name or its annotation, which may be text."""
    given = parameter.annotation
    kind = _MODULES.sub("", given) if isinstance(given, str) else getattr(given, "__name__", "")
    return kind in ("Data", "Batch") or (parameter.name in _GRAPH_ARGUMENTS and kind != "Tensor")


def _hands_on_graph(model: nn.Module, parameter: inspect.Parameter) -> bool:
    """Whether a graph is the only way to give the model its edges' weights."""
    if isinstance(model, nn.Sequential):
        return True
    takes_either = Data in get_args(parameter.annotation)
    return takes_either and all(other.name != "edge_weight" for other in _parameters(model))


def _as_features(x: Any, inputs: int) -> Tensor:
    is_float = isinstance(x, Tensor) and x.is_floating_point()
    if not is_float or x.dim() not in (2, 3) or x.shape[1] != inputs:
        found = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise Kpnn2Error(
            f"`x` must be a float tensor [samples, {inputs}], a DataFrame, a Data or a Batch, or "
            f"node rows together with their edge_index; got {found}."
        )
    return x.detach() if x.dim() == 3 else x.detach().unsqueeze(2)

"""Scores for every input and hidden node in one call."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor, nn

from kpnn2_pyg.arguments import check_choice, is_integer, positive_integer
from kpnn2_pyg.data.align import align_inputs
from kpnn2_pyg.data.dataset import PriorDataset
from kpnn2_pyg.data.loader import DataLoader
from kpnn2_pyg.errors import Kpnn2Error, brief
from kpnn2_pyg.explain.model_call import (
    ModelCall,
    Samples,
    Target,
    as_samples,
    differentiable,
    frozen_for_eval,
    in_order_of,
    model_spec,
)
from kpnn2_pyg.explain.naming import name_scored_nodes, scored_nodes
from kpnn2_pyg.explain.probes import NodeGates, NodeLocator, NodeRecorder
from kpnn2_pyg.nn.stack.model import HopStack
from kpnn2_pyg.nn.steady.model import SteadyState
from kpnn2_pyg.pyg_private import unwrapped
from kpnn2_pyg.registry import Indices

METHODS = ("conductance", "activation_x_gradient", "knockout")
MAX_STEPS = 2000

# Node values per call of the model. This bounds memory.
_VALUES_PER_CALL = 2**22
# A batch also holds its graph, and GNN layers widen it.
_BATCH_OVERHEAD = 8


def node_attributions(
    model: nn.Module,
    x: Samples,
    edge_index: Tensor | None = None,
    *,
    method: str = "conductance",
    target: Target = None,
    baseline: float | Tensor | pd.Series = 0.0,
    n_steps: int = 50,
    **arguments: object,
) -> xr.DataArray:
    """How much each input and hidden node adds to one output: ``(observation, node)``.

    A node is scored where it is computed, so skip edges and heads that read it count. Its units
    and channels are summed. The model runs in evaluation mode and is left as it was.

    Parameters
    ----------
    model
        Any module whose layers come from one prior.
    x, edge_index
        A matrix; a DataFrame, AnnData or DataArray (aligned by name); a `PriorDataset` or a
        ``Subset`` of one; a ``Data`` or ``Batch``; or node rows with their ``edge_index``.
    method
        ``"conductance"``: the node's share of the change from ``baseline`` to ``x``, along a
        straight path of ``n_steps`` steps. ``"activation_x_gradient"``: the two multiplied, at
        ``x``. ``"knockout"``: the output minus the output with the node held at 0.
    target
        The output column, or one per sample; for `HopStack` and `SteadyState` also an output
        node's name, and for a `Predictor` a class. Needed if there are several.
    baseline
        A number, a Series by input name such as ``table.mean()``, or a tensor.
    n_steps
        The steps of conductance, at most 2,000. More are slower and more exact.
    arguments
        Further keywords, which go to the model.

    Returns
    -------
    DataArray
        A score per ``observation`` and ``node``. Positive means that the node raises the output.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H"], "target": ["H", "H", "Y"]})
    >>> scores = kp.node_attributions(kp.HopStack(kp.parse_layered(edges)), torch.randn(5, 2))
    >>> scores.node.values.tolist()
    ['a', 'b', 'H']
    """
    check_choice(method, "method", *METHODS)
    if positive_integer(n_steps, "n_steps") > MAX_STEPS:
        raise Kpnn2Error(f"`n_steps` is {n_steps:,}; the limit is {MAX_STEPS:,}.")
    if isinstance(baseline, pd.Series):
        order = align_inputs(baseline.index, model_spec(model))
        baseline = torch.tensor(baseline.iloc[order].to_numpy(np.float64))
    calls, names, count = _calls(model, as_samples(x, model), edge_index, arguments)
    columns = _target_columns(in_order_of(target, names), model, count)
    parts, seen, first = [], [], 0
    with torch.inference_mode(False), frozen_for_eval(model):
        for call in calls:
            rows = slice(first, first := first + len(call.features))
            baselines = differentiable(_baselines(baseline, call.features, count)[rows])
            scorer = _Scorer(model, call, None if columns is None else columns[rows].clone())
            parts.append(scorer.scores(method, baselines, n_steps))
            seen.append(call.observations)
    scores = name_scored_nodes(torch.cat(parts), call.spec, seen[0].append(seen[1:]))
    scores.name, scores.attrs = "attribution", {"method": method}
    if method == "conductance":
        if isinstance(shown := baseline, Tensor):
            shown = shown.tolist() if shown.dim() < 2 else "a matrix"
        scores.attrs.update(n_steps=n_steps, baseline=shown)
    return scores


def _calls(
    model: nn.Module, x: Samples, edge_index: Tensor | None, arguments: dict[str, object]
) -> tuple[Iterable[ModelCall], pd.Index | None, int]:
    """One call, or one per batch of a dataset; and the names and number of all samples."""
    if not isinstance(x, PriorDataset):
        call = ModelCall(model, x, edge_index, arguments)
        return [call], call.names, len(call.features)
    if len(x) == 0:
        raise Kpnn2Error("The dataset has no samples to explain.")
    size = max(1, _VALUES_PER_CALL // (_BATCH_OVERHEAD * x[0].x.numel()))
    loader = DataLoader(x, size, device=next(model.parameters()).device)
    calls = (ModelCall(model, batch, None, arguments) for batch in loader)
    return calls, pd.Index(x.samples), len(x)


class _Scorer:
    """Scores ``[samples, nodes]`` for one call, in chunks of samples where the model allows it."""

    def __init__(self, model: nn.Module, call: ModelCall, targets: Tensor | None) -> None:
        self.model, self.call, self.registry = model, call, call.registry
        self.locator = NodeLocator(model, call)
        self.targets = self.columns = targets

    def scores(self, method: str, baselines: Tensor, n_steps: int) -> Tensor:
        features, size = differentiable(self.call.features), max(1, len(baselines))
        if self.call.resizable:
            size = max(1, _VALUES_PER_CALL // (self.registry.num_units * features.shape[2]))
        dtype = torch.promote_types(features.dtype, torch.float32)
        scores = torch.zeros(len(features), self.registry.num_nodes, dtype=dtype, device="cpu")
        for first in range(0, len(features), size):
            part = slice(first, first + size)
            self.columns = None if self.targets is None else self.targets[part]
            if method == "conductance":
                scores[part] = self.conductance(features[part], baselines[part], n_steps)
            elif method == "knockout":
                scores[part] = self.knockout(features[part], size)
            else:
                scores[part] = self.activation_x_gradient(features[part])
        return scores

    def activation_x_gradient(self, features: Tensor) -> Tensor:
        values, gradients, units = self._differentiate(features)
        return self._by_node([v * g for v, g in zip(values, gradients, strict=True)], units)

    def conductance(self, features: Tensor, baselines: Tensor, n_steps: int) -> Tensor:
        """Hidden nodes by Captum's rule, gradient times next change; inputs by quadrature."""
        points, weights = np.polynomial.legendre.leggauss(n_steps + 1)
        change = features - baselines
        totals: list[Tensor] = []
        earlier = None
        for point, weight in zip(points, weights, strict=True):
            values, gradients, units = self._differentiate(baselines + (point + 1) / 2 * change)
            totals = totals or [torch.zeros_like(value) for value in values]
            totals[0].addcmul_(change, gradients[0], value=weight / 2)
            if earlier is not None:
                _, *hidden = zip(totals, values, *earlier, strict=True)
                for total, value, before, slope in hidden:
                    total.addcmul_(value - before, slope)
            earlier = values, gradients
        return self._by_node(totals, units)

    @torch.no_grad()
    def knockout(self, features: Tensor, size: int) -> Tensor:
        registry, samples = self.registry, len(features)
        inputs = torch.tensor(registry.inputs, device=features.device)
        scores = features.new_zeros(samples, registry.num_nodes)
        reference = self._output(features)
        nodes = torch.from_numpy(scored_nodes(registry)).to(features.device)
        for group in nodes.split(max(1, size // samples)):
            factors = features.new_ones(len(group), registry.num_nodes)
            factors[torch.arange(len(group)), group] = 0
            closed = (factors.index_select(1, inputs) == 0)[:, None, :, None]
            copies = features.expand(len(group), -1, -1, -1)
            copies = copies.masked_fill(closed, 0) if closed.any() else copies
            gates = NodeGates(factors, registry, repeats=samples if len(group) > 1 else 1)
            with self.locator.probed(gates):
                out = self._output(copies.flatten(0, 1), len(group))
            scores[:, group] = (reference - out.view(len(group), samples)).T.to(scores)
        return scores

    def _differentiate(self, features: Tensor) -> tuple[list[Tensor], list[Tensor], list[Indices]]:
        """The inputs and every computed value, their gradients, and their units."""
        recorder = NodeRecorder()
        with torch.enable_grad():
            features = recorder(features, self.registry.units(self.registry.inputs))
            with self.locator.probed(recorder):
                out = self._output(features)
            gradients = torch.autograd.grad(out.sum(), recorder.values, materialize_grads=True)
        return [value.detach() for value in recorder.values], list(gradients), recorder.units

    def _by_node(self, scores: list[Tensor], units: list[Indices]) -> Tensor:
        registry = self.registry
        dtype = torch.promote_types(scores[0].dtype, torch.float32)
        # On a GPU, `index_add_` would sum a node's units in no fixed order.
        total = torch.zeros(len(scores[0]), registry.num_nodes, dtype=dtype, device="cpu")
        for number, (score, place) in enumerate(zip(scores, units, strict=True)):
            nodes = registry.owners(place)[0]
            # A state vector holds the inputs again; they are counted once, as features.
            fresh = np.flatnonzero(~np.isin(nodes, registry.inputs) | (number == 0))
            summed = score.to(dtype).reshape(*score.shape[:2], -1).sum(dim=2)[:, fresh]
            total.index_add_(1, torch.from_numpy(nodes[fresh]), summed.cpu())
        return total

    def _output(self, features: Tensor, copies: int = 1) -> Tensor:
        out = self.call.run(self.model, features)
        if out.dim() == 0 or len(out) != len(features):
            raise Kpnn2Error(
                f"The model returns {list(out.shape)} for {len(features)} samples. Wrap it in a "
                "module that returns one row per sample."
            )
        out = out.reshape(len(out), -1)
        if self.columns is None and out.shape[1] == 1:
            return out[:, 0]
        if self.columns is None or not 0 <= self.columns.min() <= self.columns.max() < out.shape[1]:
            raise Kpnn2Error(
                f"The model has {out.shape[1]} outputs, so `target` must be a column from 0 to "
                f"{out.shape[1] - 1}, or one per sample, such as model(x).argmax(dim=1)."
            )
        return out.gather(1, self.columns.to(out.device).repeat(copies)[:, None])[:, 0]


def _target_columns(target: Any, model: nn.Module, samples: int) -> Tensor | None:
    if target is None:
        return None
    if isinstance(target, str) and isinstance(model := unwrapped(model), HopStack | SteadyState):
        registry = model.spec.registry
        owners = registry.names_at(registry.owners(registry.units(registry.outputs))[0])
        if len(found := np.flatnonzero(owners == target)) == 1:
            target = found[0]
    elif isinstance(target, str) and target in (names := getattr(model, "targets", ())):
        target = list(names).index(target)
    columns = np.array(target.tolist() if isinstance(target, Tensor) else target)
    if columns.dtype.kind not in "iu" or columns.shape not in ((), (samples,)):
        raise Kpnn2Error(
            f"`target` is {brief(target)}. Give an output column, one for each of the {samples} "
            "samples, the name of a HopStack's or SteadyState's output node of width 1, or one of "
            "the model's `targets`. For a dataset's class, give dataset.classes.index(name)."
        )
    return torch.tensor(columns, dtype=torch.long, device="cpu").expand(samples)


def _baselines(baseline: object, features: Tensor, samples: int) -> Tensor:
    whole = _, inputs, channels = samples, *features.shape[1:]
    if isinstance(baseline, Tensor | float) or is_integer(baseline):
        values = torch.as_tensor(baseline, dtype=features.dtype, device=features.device).detach()
        if values.dim() and channels == 1 and values.shape[-1] == inputs and values.dim() < 3:
            values = values.unsqueeze(-1)
        if values.shape in ((), (inputs, channels), (1, inputs, channels), whole):
            return values.expand(whole)
    shape = [inputs] if channels == 1 else [inputs, channels]
    raise Kpnn2Error(
        f"`baseline` must be a number, a Series by input name, or a tensor {shape} or "
        f"{[samples, *shape]} in the order of spec.input_nodes."
    )

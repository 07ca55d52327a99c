"""A network with everything that it needs to predict from a named table."""

import copy
import inspect
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch_geometric.data import Data

from kpnn2_pyg.analysis.inputs import Inputs
from kpnn2_pyg.analysis.preparation.normalisation import Normalisation
from kpnn2_pyg.analysis.preparation.raw_data import as_in_training, with_genes_matched
from kpnn2_pyg.analysis.samples import as_inputs
from kpnn2_pyg.analysis.upstream import computed_nodes, depths, node_members, signed_members
from kpnn2_pyg.arguments import require
from kpnn2_pyg.checkpoint.store import load_checkpoint, load_spec
from kpnn2_pyg.errors import AlignmentError, CheckpointError, Kpnn2Error, brief, preview
from kpnn2_pyg.io.source import FilePath
from kpnn2_pyg.nn.base.constraints import evaluating
from kpnn2_pyg.nn.rows import input_matrix
from kpnn2_pyg.nn.stack.model import HopStack
from kpnn2_pyg.nn.steady.model import SteadyState
from kpnn2_pyg.prior.layered import LayeredSpec
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices

FORMAT = 2

Factory = Callable[[Any], nn.Module]

_LARGEST_INPUT, _FARTHEST = 6.0, 100.0
_EXTRA_STEPS = 4
_FEW_KNOWN = 0.1
_PROBES = 16
_CONTRACT = (
    "Called with `return_activations=names`, the module from `model` must return (outputs, "
    "activations), with a column per unit of those nodes, as HopStack does."
)


class Predictor(nn.Module):
    """Scaling, a network, and a linear head on all non-input nodes. `fit_predictor` trains one.

    Called on unscaled ``[samples, inputs]`` or a batch, it gives ``[samples, targets]``: log-odds
    for two classes, logits for more, or the standardised outcome.

    Parameters
    ----------
    spec
        The prior.
    targets
        The number of outputs. Without it, loading a checkpoint decides.
    model
        A function from a spec to the network, if that is not the default one.

    Attributes
    ----------
    network : nn.Module
        A `HopStack`, a `SteadyState`, or what the ``model`` factory returned.
    nodes : tuple of str
        The nodes whose units the head reads, in order.
    classes : tuple of str, or None for a continuous outcome
    targets : tuple of str
        What each output column stands for.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "P"}))
    >>> table, y, _ = kp.simulate(spec, "P", samples=50)
    >>> kp.save_checkpoint("model.safetensors", kp.fit_predictor(spec, table, y))
    >>> kp.Predictor.load("model.safetensors").predict(table).shape
    (50, 1)
    """

    mean: Tensor
    gain: Tensor

    def __init__(
        self, spec: Spec, targets: int | None = None, model: Factory | None = None
    ) -> None:
        super().__init__()
        self.spec = require(spec, Spec, "spec")
        self.nodes = computed_nodes(spec)
        self.classes: tuple[str, ...] | None = None
        self.targets: tuple[str, ...] = ()
        self.offset, self.spread = 0.0, 1.0
        self.normalisation = Normalisation()
        self.custom = model is not None
        self._matching: tuple[Any, Any] = None, None
        self.network = _network(spec, model)
        self.units = spec.registry.num_units - len(spec.input_nodes)
        self.head = nn.LazyLinear(1) if targets is None else nn.Linear(self.units, targets)
        self.register_buffer("mean", torch.zeros(len(spec.input_nodes)))
        self.register_buffer("gain", torch.ones(len(spec.input_nodes)))

    @classmethod
    def load(cls, path: FilePath, *, model: Factory | None = None) -> Self:
        """The predictor that `save_checkpoint` wrote. Give ``model`` if training was given it."""
        with torch.random.fork_rng(devices=[]):
            predictor = cls(load_spec(path), model=model)
        try:
            load_checkpoint(path, predictor)
        except CheckpointError as error:
            raise CheckpointError(
                f"'{path}' does not hold a Predictor of this release and this `model` factory. "
                f"{str(error)[:600]}",
                error.offenders,
            ) from None
        predictor.head.out_features, predictor.head.in_features = predictor.head.weight.shape
        return predictor.eval()

    def scaled(self, x: Tensor) -> Tensor:
        return standardised(x.to(self.mean), self.mean, self.gain)

    def activities(self, scaled: Tensor, **options: Any) -> Tensor:
        """``[samples, units]``: the value of each of ``nodes``."""
        found = self.network(scaled, return_activations=self.nodes, **options)
        if not isinstance(found, tuple) or found[1].shape != (len(scaled), self.units):
            raise Kpnn2Error(_CONTRACT)
        return found[1]

    def from_scaled(self, scaled: Tensor, **options: Any) -> Tensor:
        out = self.head(self.activities(scaled, **options))
        return out if out.shape[1] == 1 else out - out.mean(dim=1, keepdim=True)

    def forward(self, x: Tensor | Data, **options: Any) -> Tensor:
        if isinstance(x, Data):
            if x.edge_weight is not None:
                raise Kpnn2Error(
                    "A Predictor was trained without `edge_weight`, and cannot apply it. Delete it "
                    "from the batch, or train a HopStack of your own."
                )
            x, _ = input_matrix(x, None, self.spec.registry)
        elif not isinstance(x, Tensor):
            raise Kpnn2Error(
                f"Calling a Predictor takes a tensor or a batch, not a {type(x).__name__}. For a "
                "table, use predictor.predict(table), which matches its columns by name."
            )
        return self.from_scaled(self.scaled(x), **options)

    def read(self, data: Any, counts: str | None, options: dict[str, Any]) -> Inputs:
        """The model's inputs in a table, with counts normalised as in training."""
        data, options = with_genes_matched(self.spec, data, options, *self._matching)
        prepared = as_in_training(self.spec, data, options, counts, self.normalisation)
        return as_inputs(self.spec, *prepared)

    def normalise(self, data: Any, **table_options: Any) -> pd.DataFrame:
        """Raw counts as the ``[samples, inputs]`` that the network reads, for explaining it."""
        inputs = self.read(data, None, table_options)
        values = inputs[np.arange(len(inputs))].numpy()
        return pd.DataFrame(values, list(inputs.samples), list(self.spec.input_nodes))

    def predict(
        self, data: Any, *, counts: str | None = None, **table_options: Any
    ) -> pd.DataFrame:
        """Per sample, ``prediction`` and, for classes, a column ``probability_<class>`` each.

        ``data`` and ``table_options`` are as for `rank_nodes`; columns are matched by name. A
        predictor that was trained from counts takes raw counts, unless ``counts="keep"``.
        """
        inputs = self.read(data, counts, table_options)
        _check_samples(inputs, self.mean.cpu(), self.gain.cpu())
        values = self.estimates(inputs, np.arange(len(inputs)))
        index = pd.Index(inputs.samples, name="sample")
        if self.classes is None:
            return pd.DataFrame(values, index, ["prediction"])
        table = pd.DataFrame(values, index, [f"probability_{name}" for name in self.classes])
        table.insert(0, "prediction", np.array(self.classes)[values.argmax(axis=1)])
        return table

    def transform(
        self, data: Any, *, counts: str | None = None, **table_options: Any
    ) -> pd.DataFrame:
        """Samples x node IDs: each node's inputs, summed with the weights that the model learned.

        With one output, a high value speaks for the target. With several, each input counts by
        its importance, so a high value means high inputs. The mean sample gets 0. ``data`` and
        ``table_options`` are as for `predict`.
        """
        inputs, slopes = self.read(data, counts, table_options), self.slopes()
        _check_samples(inputs, self.mean.cpu(), self.gain.cpu())
        if len(slopes) == 1:
            weights = csr_array(node_members(self.spec) * slopes[0])
        else:
            weights = csr_array(signed_members(self.spec) * np.linalg.norm(slopes, axis=0))
        lengths = np.sqrt(weights.power(2).sum(axis=1)).clip(min=1e-30)
        parts = map(inputs.__getitem__, inputs.parts(np.arange(len(inputs))))
        values = [(weights @ self.scaled(x).numpy(force=True).T).T / lengths for x in parts]
        names = pd.Index(inputs.samples, name="sample"), pd.Index(self.nodes, name="node")
        return pd.DataFrame(np.concatenate(values, dtype=np.float32), *names)

    def slopes(self) -> np.ndarray:
        """``[targets, inputs]``: the mean gradient of the outputs at random scaled inputs."""
        noise = np.random.default_rng(0).standard_normal((_PROBES, len(self.mean)), np.float32)
        with torch.inference_mode(False), torch.enable_grad(), evaluating(self):
            x = torch.from_numpy(noise).to(self.mean).mul_(self.gain > 0).requires_grad_()
            outputs = self.from_scaled(x).mean(dim=0)
            found = [torch.autograd.grad(out, x, retain_graph=True)[0].sum(0) for out in outputs]
        return (torch.stack(found) * (self.gain > 0)).numpy(force=True)

    @torch.no_grad()
    def estimates(self, inputs: Inputs, rows: Indices) -> np.ndarray:
        """A probability per class, or one column of the outcome in its own units."""
        with evaluating(self):
            out = torch.cat([self(inputs[part]).cpu() for part in inputs.parts(rows)])
        return as_estimates(out, self)

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "classes": None if self.classes is None else list(self.classes),
            "targets": list(self.targets),
            "offset": self.offset,
            "spread": self.spread,
            "custom": self.custom,
            "normalisation": self.normalisation.state(),
            "origin": dict(zip(("ids", "merging"), self._matching, strict=True)),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if (found := state.get("format")) not in range(1, FORMAT + 1):
            raise CheckpointError(f"It has format {brief(found)}, not {FORMAT}. Upgrade kpnn2_pyg.")
        if state["custom"] and not self.custom:
            raise CheckpointError("It was trained with a `model` factory. Pass the same one.")
        self.classes = None if state["classes"] is None else tuple(state["classes"])
        self.targets = tuple(state["targets"])
        self.normalisation = Normalisation(**state.get("normalisation", {}))
        origin = state.get("origin", {})
        self._matching = origin.get("ids"), origin.get("merging")
        self.offset, self.spread = state["offset"], state["spread"]


def as_estimates(out: Tensor, scale: Any) -> np.ndarray:
    """A model's outputs as probabilities, or by the ``offset`` and ``spread`` of a quantity."""
    if scale.classes is None:
        return (out.double() * scale.spread + scale.offset).numpy()
    return class_logits(out.double()).softmax(dim=1).numpy()


def _check_samples(inputs: Inputs, mean: Tensor, gain: Tensor) -> None:
    """Name the samples that have too few values, or values unlike those of training."""
    shares, distances = [], []
    for block in map(inputs.__getitem__, inputs.parts(np.arange(len(inputs)))):
        shares.append(block.isfinite().float().mean(dim=1))
        distances.append(block.sub_(mean).mul_(gain).abs_().clamp_(max=_FARTHEST).nanmean(dim=1))
    known = torch.cat(shares).numpy()
    samples = np.array(inputs.samples, dtype=object)
    if empty := samples[known == 0].tolist():
        raise AlignmentError(
            f"Sample {preview(empty)} has no value for any input of the model. Leave it out.", empty
        )
    if sparse := samples[known < _FEW_KNOWN].tolist():
        warnings.warn(
            f"Sample {preview(sparse)} lacks over {1 - _FEW_KNOWN:.0%} of the model's inputs, so "
            "its prediction is mostly that of the mean sample.",
            stacklevel=3,
        )
    if far := samples[torch.cat(distances).numpy() > _LARGEST_INPUT / 2].tolist():
        warnings.warn(
            f"Sample {preview(far)} lies far outside the training samples, so its prediction means "
            "little. Check that it was normalised and log-transformed like them.",
            stacklevel=3,
        )


def standardised(x: Tensor, mean: Tensor, gain: Tensor) -> Tensor:
    """Missing values become the mean, and outliers are clipped."""
    return (x - mean).mul_(gain).nan_to_num_(0, 0, 0).clamp_(-_LARGEST_INPUT, _LARGEST_INPUT)


def class_logits(out: Tensor) -> Tensor:
    """A logit per class, also where the model gives the log-odds of the second of two."""
    return nn.functional.pad(out, (1, 0)) if out.shape[1] == 1 else out


def _network(spec: Any, model: Factory | None) -> nn.Module:
    if model is None and isinstance(spec, LayeredSpec):
        return HopStack(spec)
    if model is None:
        # A fixed number of steps, since training may leave the loops without a fixed point.
        return SteadyState(spec, steps=int(depths(spec).max()) + _EXTRA_STEPS)
    network = None if isinstance(model, nn.Module) or not callable(model) else model(spec)
    if not isinstance(network, nn.Module):
        raise Kpnn2Error(
            "`model` must be a function that builds a new module from a spec, such as "
            "lambda spec: kp.HopStack(spec, act='relu')."
        )
    try:
        inspect.signature(network.forward).bind(None, return_activations=())
    except TypeError:
        raise Kpnn2Error(_CONTRACT) from None
    wired = (getattr(part, "slots", None) for part in network.modules())
    if any(getattr(slots, "spec", spec) != spec for slots in wired):
        raise Kpnn2Error(
            "`model` must build its layers from the spec that it is called with, which for the "
            "control is a rewired one."
        )
    # A copy, or a function that hands out one module would carry training from fold to fold.
    return copy.deepcopy(network)

"""Training a `Predictor`, so that its output and each of its nodes predict the outcome."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kpnn2_pyg.analysis.predictor import Factory, Predictor, class_logits
from kpnn2_pyg.analysis.samples import Samples, as_samples
from kpnn2_pyg.arguments import is_integer, positive_integer, require
from kpnn2_pyg.errors import Kpnn2Error, brief
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices

_BATCH_SIZE = 96
_STEPS = 100
_INITIAL_SIZE = 0.3
_NODE_RATE, _NODE_DECAY, _NODE_DROPOUT = 0.05, 2.0, 0.25
_OUTPUT_RATE, _OUTPUT_DECAY, _OUTPUT_DROPOUT = 0.1, 3.0, 0.4
_OUTPUT_STEPS = 0.6

# PyTorch has one generator and one thread count per process, whichever thread asks.
_turn = threading.RLock()


@dataclass(frozen=True)
class Recipe:
    """What a user chooses about training."""

    model: Factory | None
    steps: int
    device: torch.device

    @classmethod
    def checked(cls, model: Any, steps: Any, device: Any, samples: int) -> "Recipe":
        if steps is None:
            steps = round(_STEPS * math.sqrt(max(1, samples / 1000)))
        try:
            device = torch.device(device)
        except (RuntimeError, TypeError):
            raise Kpnn2Error(f"`device` is {brief(device)}. Give 'cpu', 'cuda' or such.") from None
        return cls(model, positive_integer(steps, "steps"), device)


def fit_predictor(
    spec: Spec,
    data: Any,
    y: Any,
    *,
    task: str | None = None,
    model: Factory | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    **table_options: Any,
) -> Predictor:
    """Train the model of `rank_nodes` on all samples. The arguments are that function's.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "P"}))
    >>> table = pd.DataFrame({"a": [0.0, 1, 8, 9], "b": [1.0, 0, 0, 1]})
    >>> predictor = kp.fit_predictor(spec, table, ["well", "well", "ill", "ill"])
    >>> predictor.predict(table[["b", "a"]]).prediction.tolist()
    ['well', 'well', 'ill', 'ill']
    """
    samples = as_samples(require(spec, Spec, "spec"), data, y, None, task, table_options)
    recipe = Recipe.checked(model, steps, device, len(samples.inputs))
    with repeatable(int(seeds(seed).generate_state(1)[0]), recipe.device):
        trainer = Trainer(spec, samples, recipe)
        trainer.teach_nodes(samples.order, recipe.steps)
        trainer.teach_output(samples.order, recipe.steps)
    return trainer.predictor


def seeds(seed: Any, *purpose: int) -> np.random.SeedSequence:
    """An independent stream for each ``purpose``."""
    if not is_integer(seed) or not 0 <= seed < 2**63:
        raise Kpnn2Error(f"`seed` must be an integer from 0 to 2**63 - 1, not {brief(seed)}.")
    return np.random.SeedSequence(int(seed), spawn_key=purpose)


@contextmanager
def repeatable(seed: int, device: torch.device) -> Iterator[None]:
    """One thread and a seeded generator; the caller's are restored afterwards."""
    try:
        device = torch.zeros(1, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise Kpnn2Error(f"`device` {device} is unusable: {str(error)[:200]}. Try 'cpu'.") from None
    gpus = [device] if device.type == "cuda" else []
    with _turn, torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


class Trainer:
    """A new `Predictor`. Each call reads only the rows that it is given, and scales by them."""

    def __init__(self, spec: Spec, samples: Samples, recipe: Recipe) -> None:
        self.inputs, self.outcome, self.device = samples.inputs, samples.outcome, recipe.device
        # Whatever the default device, these come from the generator that `repeatable` seeds.
        with torch.device("cpu"):
            self.predictor = predictor = Predictor(spec, len(self.outcome.targets), recipe.model)
            self.random = np.random.default_rng(int(torch.randint(2**62, ())))
        predictor.classes, predictor.targets = self.outcome.classes, self.outcome.targets
        predictor.to(self.device, torch.float32)
        if recipe.model is None:
            for parameter in predictor.network.parameters():
                parameter.detach().mul_(_INITIAL_SIZE)

    def teach_nodes(self, rows: Indices, steps: int) -> None:
        """Train the network, from where it stands, so that each unit alone predicts the outcome."""
        y = self._standard_outcome(rows)
        parameters = self.predictor.network.parameters()
        groups = [{"params": parameters, "lr": _NODE_RATE, "weight_decay": _NODE_DECAY}]
        self._descend(rows, steps, groups, _NODE_DROPOUT, lambda a, batch: -_explained(a, y[batch]))

    def teach_output(self, rows: Indices, steps: int) -> None:
        """Train a new head, and the network with it, so that the output predicts the outcome."""
        predictor, head, values = self.predictor, self.predictor.head, self.outcome.values[rows]
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        if predictor.classes is None:
            predictor.offset, predictor.spread = float(values.mean()), float(values.std())
            y = self._standard_outcome(rows)
        else:
            y = torch.tensor(values, device=self.device)
            counts = np.bincount(values, minlength=len(predictor.classes))
            shares = torch.from_numpy(counts + 0.5).log()
            head.bias.detach().copy_((shares - shares[0])[-len(head.bias) :])

        def loss(activities: Tensor, batch: Indices) -> Tensor:
            if predictor.classes is None:
                return nn.functional.mse_loss(head(activities), y[batch])
            return nn.functional.cross_entropy(class_logits(head(activities)), y[batch])

        # Restraint costs accuracy once samples outnumber inputs.
        restraint = min(1, len(predictor.mean) / len(rows))
        decay = _OUTPUT_DECAY * restraint
        groups = [
            {"params": predictor.network.parameters(), "lr": _OUTPUT_RATE, "weight_decay": decay},
            {"params": [head.weight], "lr": predictor.units**-0.5, "weight_decay": decay / 10},
            {"params": [head.bias], "lr": _OUTPUT_RATE, "weight_decay": 0},
        ]
        steps = math.ceil(_OUTPUT_STEPS * steps)
        self._descend(rows, steps, groups, _OUTPUT_DROPOUT * restraint, loss)

    def _standard_outcome(self, rows: Indices) -> Tensor:
        columns = self.outcome.columns()[rows]
        spread = np.where(np.ptp(columns, axis=0) > 0, columns.std(axis=0), np.inf)
        return torch.from_numpy((columns - columns.mean(axis=0)) / spread).float().to(self.device)

    def _descend(
        self,
        rows: Indices,
        steps: int,
        groups: list[Any],
        dropout: float,
        loss: Callable[[Tensor, Indices], Tensor],
    ) -> None:
        predictor = self.predictor.train()
        predictor.mean, predictor.gain = (t.to(self.device) for t in self.inputs.scaling(rows))
        optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.95), fused=True)
        rates = [group["lr"] for group in optimizer.param_groups]
        dropped = round(256 * dropout)
        for step, batch in enumerate(self._batches(len(rows), steps)):
            x = predictor.scaled(self.inputs[rows[batch]])
            draws = np.frombuffer(self.random.bytes(x.numel()), np.uint8).reshape(x.shape)
            kept = torch.from_numpy((draws >= dropped).view(np.uint8))
            x.mul_(kept.to(x).mul_(256 / (256 - dropped)))
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * (1 - step / steps)
            loss(predictor.activities(x), batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        predictor.eval()
        if not all(parameter.isfinite().all() for parameter in predictor.parameters()):
            raise Kpnn2Error("Training diverged. Give `model` a bounded activation such as tanh.")

    def _batches(self, samples: int, steps: int) -> Iterator[Indices]:
        parts: list[Indices] = []
        for _ in range(steps):
            order = parts or np.array_split(
                self.random.permutation(samples), math.ceil(samples / _BATCH_SIZE)
            )
            *parts, batch = order
            yield batch


def _explained(activities: Tensor, y: Tensor) -> Tensor:
    """The variance of ``y`` that each unit's own least-squares line explains, summed over units."""
    centred = activities - activities.mean(dim=0)
    covariance = y.T @ centred
    return (covariance.square().sum(dim=0) / (centred.square().sum(dim=0) + 1e-4)).sum() / len(y)

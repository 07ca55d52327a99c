"""Training a `Predictor`, so that its output and each of its nodes predict the outcome."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kpnn2_pyg.analysis.predictor import Factory, Predictor, class_logits
from kpnn2_pyg.analysis.samples import Samples, read_samples
from kpnn2_pyg.arguments import is_integer, positive_integer, require
from kpnn2_pyg.errors import Kpnn2Error, brief
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices

_BATCH_SIZE = 96
_STEPS = 120
_RATE = 0.05
_HEAD_RATE = 0.3
_DECAY = 0.1
_HEAD_DECAY = 0.1
_INPUT_DROPOUT = 0.3
_NODE_LOSS = 10.0
_INIT = 0.3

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
            device = torch.zeros(1, device=device).device
        except (AssertionError, RuntimeError, TypeError) as error:
            raise Kpnn2Error(
                f"`device` {brief(device)} cannot be used ({str(error)[:200]}). Try 'cpu'."
            ) from None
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
    samples = read_samples(require(spec, Spec, "spec"), data, y, None, task, table_options)
    recipe = Recipe.checked(model, steps, device, len(samples.inputs))
    with repeatable(int(seeds(seed).generate_state(1)[0]), recipe.device):
        trainer = Trainer(spec, samples, recipe)
        trainer.learn(samples.order, recipe.steps)
    return trainer.predictor


def seeds(seed: Any, *purpose: int) -> np.random.SeedSequence:
    """An independent stream for each ``purpose``."""
    if not is_integer(seed) or not 0 <= seed < 2**63:
        raise Kpnn2Error(f"`seed` must be an integer from 0 to 2**63 - 1, not {brief(seed)}.")
    return np.random.SeedSequence(int(seed), spawn_key=purpose)


@contextmanager
def repeatable(seed: int, device: torch.device) -> Iterator[None]:
    """One thread and a seeded generator; the caller's are restored afterwards."""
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
    """A new `Predictor` and its optimiser. Each `learn` goes on from where the last one ended."""

    def __init__(self, spec: Spec, samples: Samples, recipe: Recipe) -> None:
        self.inputs, self.outcome, self.device = samples.inputs, samples.outcome, recipe.device
        self.predictor = predictor = Predictor(spec, len(self.outcome.targets), recipe.model)
        predictor.classes, predictor.targets = self.outcome.classes, self.outcome.targets
        predictor.to(self.device)
        nn.init.zeros_(predictor.head.weight)
        if recipe.model is None:
            for parameter in predictor.network.parameters():
                parameter.detach().mul_(_INIT)
        head_rate = _HEAD_RATE / predictor.units**0.5
        groups: list[dict[str, Any]] = [
            {"params": list(predictor.network.parameters()), "peak": _RATE, "weight_decay": _DECAY},
            {"params": [predictor.head.weight], "peak": head_rate, "weight_decay": _HEAD_DECAY},
            {"params": [predictor.head.bias], "peak": _RATE, "weight_decay": 0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.95), fused=True)
        self.random = np.random.default_rng(int(torch.randint(2**62, ())))

    def learn(self, rows: Indices, steps: int) -> None:
        """Fit the scaling to these rows and train on them. No other row is read."""
        predictor = self.predictor.train()
        predictor.mean, predictor.gain = (t.to(self.device) for t in self.inputs.scaling(rows))
        columns = self.outcome.columns()[rows]
        spread = columns.std(axis=0)
        spread[spread == 0] = 1
        standard = torch.tensor((columns - columns.mean(axis=0)) / spread).float().to(self.device)
        codes = torch.tensor(self.outcome.values[rows] if predictor.classes else 0).to(self.device)
        if predictor.classes is None:
            predictor.offset, predictor.spread = float(columns.mean()), float(spread[0])
        for step, batch in enumerate(self._batches(len(rows), steps)):
            x = predictor.scaled(self.inputs[rows[batch]])
            kept = self.random.random(x.shape, dtype=np.float32) >= _INPUT_DROPOUT
            activities = predictor.activities(
                x * torch.from_numpy(kept).to(x) / (1 - _INPUT_DROPOUT)
            )
            out = predictor.head(activities)
            if predictor.classes is None:
                loss = nn.functional.mse_loss(out, standard[batch])
            else:
                loss = nn.functional.cross_entropy(class_logits(out), codes[batch])
            loss = loss - _NODE_LOSS * _explained(activities, standard[batch])
            for group in self.optimizer.param_groups:
                group["lr"] = group["peak"] * (1 - step / steps)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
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
    """The variance of ``y`` that each unit's own least-squares line explains, on average."""
    centred = activities - activities.mean(dim=0)
    covariance = y.T @ centred
    return (covariance.square().sum(dim=0) / (centred.square().sum(dim=0) + 1e-4)).mean() / len(y)

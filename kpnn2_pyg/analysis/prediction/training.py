"""Training a `Predictor` that learns which nodes matter, and a linear model to compare with."""

import copy
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]
from torch import nn

from kpnn2_pyg.analysis.prediction.descent import Descent
from kpnn2_pyg.analysis.prediction.flows import follow
from kpnn2_pyg.analysis.prediction.lesson import Lesson
from kpnn2_pyg.analysis.prediction.predictor import Factory, Predictor
from kpnn2_pyg.analysis.prediction.teacher import fit_teacher
from kpnn2_pyg.analysis.preparation.raw_data import for_training
from kpnn2_pyg.analysis.samples import as_samples
from kpnn2_pyg.analysis.upstream import node_members
from kpnn2_pyg.arguments import is_integer, positive_integer, require
from kpnn2_pyg.errors import Kpnn2Error, advice, brief
from kpnn2_pyg.prior.spec import Spec

_STEPS = 100
_IMITATION_RATE, _CUSTOM_RATE, _LEARNING_RATE = 0.03, 0.1, 0.1
# With so many samples per input, the labels can show more than the teacher's sums.
_PLENTY = 10

# PyTorch has one generator and one thread count per process, whichever thread asks.
_turn = threading.RLock()
# Made once, since finding the libraries takes longer than a small fit.
_libraries = ThreadpoolController()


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
            raise Kpnn2Error(
                advice("`device` is {}. Give 'cpu', 'cuda' or such.", brief(device))
            ) from None
        return cls(model, positive_integer(steps, "steps"), device)


def fit_predictor(
    spec: Spec,
    data: Any,
    y: Any,
    *,
    task: str | None = None,
    reference: Any = None,
    counts: str | None = None,
    model: Factory | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    **table_options: Any,
) -> Predictor:
    """Train a network on the prior that learns which nodes matter, and shrinks the rest.

    It is the model that `rank_nodes` tests in held-out samples, here trained on all of them.

    Parameters
    ----------
    spec, data, y, task, counts, model, steps, seed, device, table_options
        As for `rank_nodes`.
    reference
        The class that comes first in ``classes``. With two, the output is the other's log-odds.

    Returns
    -------
    A `Predictor` in evaluation mode, which holds its own scaling and class names. With
    ``counts``, it also holds their normalisation, and its ``predict`` takes raw counts.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "P"}))
    >>> table = pd.DataFrame({"a": [0.0, 1, 8, 9], "b": [1.0, 0, 0, 1]})
    >>> predictor = kp.fit_predictor(spec, table, ["well", "well", "ill", "ill"])
    >>> predictor.predict(table[["b", "a"]]).prediction.tolist()
    ['well', 'well', 'ill', 'ill']
    """
    require(spec, Spec, "spec")
    data, table_options, normalisation = for_training(spec, data, table_options, counts)
    samples = as_samples(spec, data, y, table_options, task=task, reference=reference)
    recipe = Recipe.checked(model, steps, device, len(samples.inputs))
    with repeatable(int(seeds(seed).generate_state(1)[0]), recipe.device):
        trained = train_network(
            samples.spec, node_members(samples.spec), Lesson(samples, samples.order), recipe
        )
    trained.normalisation = normalisation
    return trained


def train_network(spec: Spec, members: csr_array, lesson: Lesson, recipe: Recipe) -> Predictor:
    """``members`` is `node_members` of ``spec``. Call it within `repeatable`."""
    outcome, random = lesson.outcome, _generator()
    # Whatever the default device, the weights come from the generator that `repeatable` seeds.
    with torch.device("cpu"):
        predictor = Predictor(spec, len(outcome.targets), recipe.model)
    predictor.classes, predictor.targets = outcome.classes, outcome.targets
    predictor.offset, predictor.spread = lesson.offset, lesson.spread
    predictor.mean, predictor.gain = lesson.mean, lesson.gain
    predictor.float()
    afresh = partial(predictor.load_state_dict, copy.deepcopy(predictor.state_dict()))
    teacher = fit_teacher(lesson, members)
    if recipe.model is None:
        spread = float((lesson.spectrum.x @ teacher.weights.astype(np.float32)).std(axis=0).max())
        follow(predictor, teacher, spread, random)
    descent = Descent(predictor.to(recipe.device), predictor.from_scaled, lesson, random)
    descent.imitate(teacher, recipe.steps, _CUSTOM_RATE if recipe.model else _IMITATION_RATE)
    is_plenty = len(lesson.rows) >= _PLENTY * lesson.inputs.width
    if is_plenty or len(lesson.aside):
        descent.learn(recipe.steps, _LEARNING_RATE, afresh if is_plenty else None)
    return predictor.eval()


def train_linear(lesson: Lesson, recipe: Recipe) -> nn.Module:
    """What `train_network` does, without a prior. The model takes scaled inputs."""
    teacher = fit_teacher(lesson, csr_array((0, lesson.inputs.width)))
    model = nn.Linear(lesson.inputs.width, len(teacher.bias), device="cpu", dtype=torch.float32)
    model.weight.detach().copy_(torch.from_numpy(teacher.weights.T))
    model.bias.detach().copy_(torch.from_numpy(teacher.bias))
    if len(lesson.aside):
        Descent(model, model, lesson, _generator()).learn(recipe.steps, _LEARNING_RATE, None)
    return model


def _generator() -> np.random.Generator:
    return np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))


def seeds(seed: Any, *purpose: int) -> np.random.SeedSequence:
    """An independent stream for each ``purpose``."""
    if not is_integer(seed) or not 0 <= seed < 2**63:
        raise Kpnn2Error(
            advice("`seed` must be an integer from 0 to 2**63 - 1, not {}.", brief(seed))
        )
    return np.random.SeedSequence(int(seed), spawn_key=purpose)


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums are then added in one order, whatever the machine's number of cores."""
    with _turn, _libraries.limit(limits=1, user_api="blas"):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


@contextmanager
def repeatable(seed: int, device: torch.device) -> Iterator[None]:
    """One thread and a seeded generator; the caller's are restored afterwards."""
    try:
        device = torch.zeros(1, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise Kpnn2Error(
            advice("`device` {} is unusable: {}. Try 'cpu'.", device, str(error)[:200])
        ) from None
    gpus = [device] if device.type == "cuda" else []
    with (
        one_thread(),
        torch.random.fork_rng(gpus),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield

"""A model's weights together with the priors that name them."""

import copy
import json
from collections import OrderedDict
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from kpnn2_pyg.arguments import require
from kpnn2_pyg.checkpoint.archive import read_archive, write_archive
from kpnn2_pyg.collector import collector_paused
from kpnn2_pyg.errors import CheckpointError, preview
from kpnn2_pyg.io.source import FilePath
from kpnn2_pyg.nn.base.constraints import could_be, note_settings
from kpnn2_pyg.nn.base.guard import Guarded, check_guards, guard_keys
from kpnn2_pyg.nn.linear.conv import HopConv
from kpnn2_pyg.nn.stack.model import HopStack
from kpnn2_pyg.nn.steady.model import SteadyState
from kpnn2_pyg.prior.adjacency import AdjacencySpec
from kpnn2_pyg.prior.layered import LayeredSpec
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.pyg_private import unwrapped
from kpnn2_pyg.simplicial.complex import NamedComplex
from kpnn2_pyg.simplicial.conv import SANConv
from kpnn2_pyg.simplicial.models import SAN
from kpnn2_pyg.version import __version__

Named = Spec | NamedComplex
_KINDS: list[type[Named]] = [LayeredSpec, AdjacencySpec, NamedComplex]
_SPEC_TYPES = {kind.layout: kind for kind in _KINDS}


@collector_paused()
def save_checkpoint(path: FilePath, model: nn.Module, *, spec: Named | None = None) -> None:
    """Write a model's state and the spec of each of its layers to one file, atomically.

    Parameters
    ----------
    path
        The file to write or replace.
    model
        Any module that holds this library's layers.
    spec
        A spec or a complex. It is needed only if no layer was built from one.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H"], "target": ["H", "H", "Y"]})
    >>> kp.save_checkpoint("model.safetensors", kp.HopStack(kp.parse_layered(edges)))
    """
    model = unwrapped(require(model, nn.Module, "model"))
    layers = _layer_specs(model)
    specs = {found.fingerprint: found for found in layers.values()}
    if spec is not None:
        if _fingerprint(spec) not in specs and specs:
            raise CheckpointError("The model was not built from `spec`. Leave that argument out.")
        specs[spec.fingerprint] = spec
    if not specs and not any(isinstance(module, SANConv) for module in model.modules()):
        raise CheckpointError(
            "No layer of the model knows its prior. Build layers with HopStack, from_hop or "
            "from_adjacency, or pass `spec=`."
        )
    state = model.state_dict()
    extra = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
    if unfit := [key for key, value in extra.items() if not _survives_json(value)]:
        raise CheckpointError(
            f"A checkpoint holds tensors and JSON values only, which {preview(unfit)} is not. "
            "Return one of those from get_extra_state.",
            unfit,
        )
    manifest = {
        "written_by": __version__,
        "specs": {fingerprint: found.to_dict() for fingerprint, found in specs.items()},
        "layers": {name: found.fingerprint for name, found in layers.items()},
        "activations": {name: _described(acts) for name, acts in _activations(model).items()},
        "extra_state": extra,
        "module_versions": getattr(state, "_metadata", {}),
    }
    write_archive(path, manifest, {k: v for k, v in state.items() if k not in extra})


@collector_paused()
def load_spec(path: FilePath, *, layer: str | None = None) -> Any:
    """Read the spec in a checkpoint, to build the model again.

    Parameters
    ----------
    path
        A file from `save_checkpoint`.
    layer
        If the file holds several specs, the module name of a layer of the one you want.

    Returns
    -------
    Spec or NamedComplex
        What the saved layers were built from.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H"], "target": ["H", "H", "Y"]})
    >>> kp.save_checkpoint("model.safetensors", kp.HopStack(kp.parse_layered(edges)))
    >>> kp.load_spec("model.safetensors").input_nodes
    ('a', 'b')
    """
    manifest, _ = read_archive(path)
    specs, layers = manifest["specs"], manifest["layers"]
    if not specs:
        raise CheckpointError(f"'{path}' holds no spec: its weights suit any complex.")
    chosen = set(specs)
    if layer is not None:
        chosen = {found for name, found in layers.items() if f"{name}.".startswith(f"{layer}.")}
    if len(chosen) != 1:
        examples = list({fingerprint: name for name, fingerprint in layers.items()}.values())
        raise CheckpointError(
            f"'{path}' holds {len(specs)} specs, and `layer={layer!r}` does not pick one. Name one "
            f"of its layers, such as {preview(examples)}.",
            examples,
        )
    payload = specs[chosen.pop()]
    return _SPEC_TYPES[payload["layout"]].from_dict(payload)


@collector_paused()
def load_checkpoint(path: FilePath, model: nn.Module, *, spec: Named | None = None) -> None:
    """Load a checkpoint into a model built like the saved one. On any error, nothing changes.

    Parameters
    ----------
    path
        A file from `save_checkpoint`.
    model
        The module to load into. It is changed in place.
    spec
        If given, the checkpoint must hold it. That guards layers which do not know their prior.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H"], "target": ["H", "H", "Y"]})
    >>> kp.save_checkpoint("model.safetensors", kp.HopStack(kp.parse_layered(edges)))
    >>> model = kp.HopStack(kp.load_spec("model.safetensors"))
    >>> kp.load_checkpoint("model.safetensors", model)
    """
    model = unwrapped(require(model, nn.Module, "model"))
    manifest, tensors = read_archive(path)
    if spec is not None and _fingerprint(spec) not in manifest["specs"]:
        raise CheckpointError(
            f"'{path}' was not saved with this {type(spec).__name__}. Build the model and its data "
            "with load_spec(path)."
        )
    state: Any = OrderedDict({**tensors, **manifest["extra_state"]})
    state._metadata = manifest["module_versions"]
    check_guards(model, state)
    saved = manifest["layers"]
    layers = _layer_specs(model).items()
    if others := [n for n, s in layers if saved.get(n, s.fingerprint) != s.fingerprint]:
        raise CheckpointError(
            f"The checkpoint has another prior in layer {preview(others)}. Build the model with "
            "the spec from load_spec(path).",
            others,
        )
    for name, acts in _activations(model).items():
        expected = manifest["activations"].get(name, found := _described(acts))
        if expected != found and not _are_rescheduled(acts, expected):
            raise CheckpointError(
                f"The checkpoint was saved with activation {preview(expected)} in "
                f"'{name or type(model).__name__}', not {preview(found)}. Use that `act`.",
                [name],
            )
    current = model.state_dict()
    guards = guard_keys(model)
    _check_entries(*({k: v for k, v in s.items() if k not in guards} for s in (state, current)))
    backup = {k: v.clone() if type(v) is Tensor else copy.deepcopy(v) for k, v in current.items()}
    try:
        model.load_state_dict(state)
    except BaseException:
        _restore(model, current, backup)
        raise


def _restore(model: nn.Module, current: dict[str, Any], backup: dict[str, Any]) -> None:
    """Undo a load without calling the hooks that may have made it fail."""
    for key, value in backup.items():
        owner, _, name = key.rpartition(".")
        if name == "_extra_state":
            model.get_submodule(owner).set_extra_state(value)
        elif not is_lazy(value):
            current[key].copy_(value)


def _check_entries(saved: dict[str, Any], current: dict[str, Any]) -> None:
    resized = [
        key
        for key, value in current.items()
        if isinstance(value, Tensor)
        and isinstance(saved.get(key), Tensor)
        and not is_lazy(value)
        and value.shape != saved[key].shape
    ]
    faults = {
        "it lacks": [key for key in current if key not in saved],
        "the model lacks": [key for key in saved if key not in current],
        "shapes differ for": resized,
    }
    if any(faults.values()):
        listed = "; ".join(f"{what} {preview(keys)}" for what, keys in faults.items() if keys)
        raise CheckpointError(
            f"The checkpoint does not fit the model: {listed}. Build the model as it was saved.",
            [key for keys in faults.values() for key in keys],
        )
    if empty := [key for key, value in current.items() if getattr(value, "is_meta", False)]:
        raise CheckpointError(
            f"The model has no memory for {preview(empty)}. Call model.to_empty(device=...) first.",
            empty,
        )


def _fingerprint(spec: Named) -> str:
    return (spec if isinstance(spec, NamedComplex) else require(spec, Spec, "spec")).fingerprint


def _layer_specs(model: nn.Module) -> dict[str, Named]:
    return {
        name: spec
        for name, module in model.named_modules()
        if isinstance(module, Guarded) and (spec := module.tied_to()) is not None
    }


def _described(acts: list[nn.Module]) -> list[str]:
    return list(dict.fromkeys(map(note_settings, acts)))


def _are_rescheduled(acts: list[nn.Module], saved: list[str]) -> bool:
    """Whether the activations differ from the saved ones only in settings that have moved."""
    fits = np.array([[could_be(act, text) for text in saved] for act in acts], dtype=bool)
    has_moved = any(act._is_scheduled for act in acts)
    return bool(has_moved and fits.any(axis=0).all() and fits.any(axis=1).all())


def _activations(model: nn.Module) -> dict[str, list[nn.Module]]:
    """The activations of each of our modules that has its own."""
    return {
        name: [m.act] if isinstance(m, HopConv) else list(m.acts)
        for name, m in model.named_modules()
        if isinstance(m, HopStack | SteadyState | HopConv | SAN)
    }


def _survives_json(value: object) -> bool:
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False

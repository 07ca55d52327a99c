"""The checkpoint file: safetensors, so tensors and JSON but never code."""

import hashlib
import json
import os
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from kpnn2_pyg.errors import CheckpointError, Kpnn2Error
from kpnn2_pyg.io.source import FilePath, as_path
from kpnn2_pyg.io.writing import replacing_file
from kpnn2_pyg.nn.base.guard import tensor_text, text_tensor

FORMAT = "2"

# Format 1 has its slots in another order, which each layer recognises by its digest.
_READABLE = ("1", FORMAT)
_FORMAT_KEY = "kpnn2_pyg_checkpoint"
_STATE = "state/"


def write_archive(path: FilePath, manifest: dict[str, Any], state: dict[str, Tensor]) -> None:
    """Write the whole file or, on any failure, leave ``path`` as it was."""
    tensors = {
        _STATE + key: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, value in state.items()
    }
    tensors["manifest"] = text_tensor(json.dumps(manifest, separators=(",", ":")))
    contents = save(tensors, {_FORMAT_KEY: FORMAT, "sha256": _checksum(tensors)})
    try:
        with replacing_file(path) as draft:
            draft.write_bytes(contents)
    except (Kpnn2Error, OSError) as error:
        reason = f"{error.strerror}." if isinstance(error, OSError) else error
        raise CheckpointError(f"Cannot write the checkpoint '{path}': {reason}") from error


def read_archive(path: FilePath) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not (found := as_path(path)).is_file():
        raise CheckpointError(f"There is no checkpoint file '{path}'. Check the path.")
    try:
        with safe_open(os.fspath(found), framework="pt") as file:
            header = file.metadata() or {}
            _check_format(path, header.get(_FORMAT_KEY))
            # Copied, or the tensors would change if the mapped file did.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"Cannot read '{path}' ({error}): it is cut short, or was not written by "
            "save_checkpoint. A file from torch.save goes through torch.load and load_state_dict."
        ) from error
    if _checksum(tensors) != header.get("sha256"):
        raise CheckpointError(f"'{path}' fails its checksum, so it is damaged. Restore a copy.")
    manifest = json.loads(tensor_text(tensors.pop("manifest")))
    return manifest, {key.removeprefix(_STATE): value for key, value in tensors.items()}


def _check_format(path: FilePath, version: str | None) -> None:
    if version is None:
        raise CheckpointError(f"'{path}' holds tensors, but was not written by save_checkpoint.")
    if version not in _READABLE:
        raise CheckpointError(
            f"'{path}' has checkpoint format {version[:20]}; this release reads formats up to "
            f"{FORMAT}. Upgrade kpnn2_pyg."
        )


def _checksum(tensors: dict[str, Tensor]) -> str:
    total = hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        total.update(json.dumps([key, str(tensor.dtype), list(tensor.shape)]).encode())
        if tensor.numel():
            total.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()

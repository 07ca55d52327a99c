"""Files that appear whole or not at all, and tables that are safe in a spreadsheet."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import pandas as pd
from filelock import FileLock

from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.io.source import FilePath, as_path

_DRAFT = ".kpnn2-pyg-"
_LOCK = "lock"
# On Windows, files keep the restrictions of a private folder when they leave it.
_SCRATCH_MODE = 0o777 if os.name == "nt" else 0o700
_FORMULA = re.compile(r"[\t\n]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


@contextmanager
def replacing(folder: Path, first: str = "", last: str = "") -> Iterator[Path]:
    """An empty folder, whose files then move into ``folder``: all of them, or on failure none.

    Even a kill never mixes old files with new ones. It may leave only a part of either set, but
    then that part has the file ``first`` and lacks the file ``last``.
    """
    with _scratch(folder) as scratch:
        new, old = scratch / "new", scratch / "old"
        with naming(folder):
            new.mkdir()
            old.mkdir()
        yield new
        names = sorted(os.listdir(new), key=lambda name: (name != first, name == last, name))
        for name in names:
            with naming(folder / name):
                _finish(new / name, folder / name)
        moves = [(folder / n, old / n) for n in reversed(names) if (folder / n).is_file()]
        moves += [(new / name, folder / name) for name in names]
        begun = []
        try:
            for source, target in moves:
                begun.append((source, target))
                with naming(folder / source.name):
                    os.replace(source, target)
        except BaseException:
            for source, target in reversed(begun):
                if not os.path.lexists(source):
                    os.replace(target, source)
            raise
    # Only now, as they may hold the last copy of earlier results.
    for leftover in leftovers(folder):
        with suppress(OSError, NotImplementedError):
            with FileLock(leftover / _LOCK, timeout=0):
                pass
            shutil.rmtree(leftover)


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """A hidden folder that is locked for as long as this process uses it."""
    scratch = _unused_path(folder)
    lock = FileLock(scratch / _LOCK, timeout=0)
    with naming(folder):
        scratch.mkdir(_SCRATCH_MODE)
    try:
        # Some network drives have no locks. Nothing is cleared away there.
        with suppress(OSError, NotImplementedError):
            lock.acquire()
        yield scratch
    finally:
        lock.release()
        shutil.rmtree(scratch, ignore_errors=True)


def leftovers(folder: Path) -> list[Path]:
    """The scratch folders of runs that were killed, or that are still writing."""
    return [
        path
        for path in folder.glob(_DRAFT + "*")
        # One that holds nothing yet may be about to be locked.
        if not path.is_symlink() and any(entry.name != _LOCK for entry in path.glob("*"))
    ]


def _finish(draft: Path, target: Path) -> None:
    """Put the draft on the disk, with the permissions of the file that it replaces."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    if target.is_file():
        shutil.copymode(target, draft)


@contextmanager
def replacing_file(path: FilePath) -> Iterator[Path]:
    """A path to write to, whose file then takes the place of ``path``."""
    path = check_file(path)
    draft = _unused_path(path.parent, path.suffix)
    with naming(path):
        draft.touch(0o600 if path.is_file() else 0o666, exist_ok=False)
        try:
            yield draft
            _finish(draft, path)
            os.replace(draft, path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise


@contextmanager
def naming(path: FilePath) -> Iterator[None]:
    """Make errors from the disk name this file, in place of its draft or of none."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error


def _unused_path(folder: Path, suffix: str = "") -> Path:
    return folder / f"{_DRAFT}{secrets.token_hex(8)}{suffix}"


def check_file(path: FilePath) -> Path:
    """Where ``path`` leads, if a file can be written there."""
    resolved = as_path(path).resolve()
    if resolved.exists() and not resolved.is_file():
        raise Kpnn2Error(f"'{path}' is a folder or a device. Give the name of a file.")
    check_writable(resolved.parent)
    return resolved


def check_writable(folder: Path) -> None:
    # One attempt: on Windows, tempfile takes a refusal for a taken name, and tries on and on.
    probe = _unused_path(folder)
    try:
        probe.touch(exist_ok=False)
        probe.unlink()
    except OSError as error:
        raise Kpnn2Error(
            f"Cannot write in '{folder}': {error.strerror}. Choose another folder."
        ) from None


def write_csv(table: pd.DataFrame, file: Path | TextIO) -> None:
    """UTF-8, without the index. Text that a spreadsheet would run gets an apostrophe in front."""
    texts = {
        name: column.map({text: _inert(text) for text in column.dropna().unique()})
        for name, column in table.select_dtypes(exclude=["number", "bool"]).items()
    }
    table.assign(**texts).to_csv(file, index=False, lineterminator="\n", encoding="utf-8")


def _inert(value: object) -> str:
    text = re.sub("\r\n?", "\n", str(value))
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

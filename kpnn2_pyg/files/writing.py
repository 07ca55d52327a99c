"""Files that appear whole or not at all, and tables that are safe in a spreadsheet."""

import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.files.source import FilePath, as_path

_FORMULA = re.compile(r"[\t\n]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files then move into ``folder``: all of them, or on failure none."""
    with tempfile.TemporaryDirectory(prefix=".kpnn2-pyg-", dir=folder) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        old.mkdir()
        yield new
        names = sorted(os.listdir(new))
        for name in names:
            _finish(new / name, folder / name)
        try:
            for name in names:
                if (folder / name).is_file():
                    os.replace(folder / name, old / name)
                os.replace(new / name, folder / name)
        except BaseException:
            for name in names:
                if os.path.lexists(old / name):
                    os.replace(old / name, folder / name)
                elif not (new / name).exists():
                    (folder / name).unlink()
            raise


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
    draft = path.with_name(f".kpnn2-pyg-{secrets.token_hex(8)}{path.suffix}")
    draft.touch(0o600 if path.is_file() else 0o666, exist_ok=False)
    try:
        yield draft
        _finish(draft, path)
        os.replace(draft, path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def check_file(path: FilePath) -> Path:
    """Where ``path`` leads, if a file can be written there."""
    resolved = as_path(path).resolve()
    if resolved.exists() and not resolved.is_file():
        raise Kpnn2Error(f"'{path}' is a folder or a device. Give the name of a file.")
    check_writable(resolved.parent)
    return resolved


def check_writable(folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Kpnn2Error(
            f"Cannot write in '{folder}': {error.strerror}. Choose another folder."
        ) from None


def write_csv(table: pd.DataFrame, file: Any) -> None:
    """UTF-8, without the index. Text that a spreadsheet would run gets an apostrophe in front."""
    texts = {
        name: column.map({text: _inert(text) for text in column.dropna().unique()})
        for name, column in table.select_dtypes(exclude=["number", "bool"]).items()
    }
    table.assign(**texts).to_csv(file, index=False, lineterminator="\n", encoding="utf-8")


def _inert(value: Any) -> str:
    text = re.sub("\r\n?", "\n", str(value))
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

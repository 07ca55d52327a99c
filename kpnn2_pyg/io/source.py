"""A file that a reader was given: its format, its contents, and errors that point into it."""

import bz2
import codecs
import io
import lzma
import os
import unicodedata
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

from isal import igzip, isal_zlib

from kpnn2_pyg.errors import Kpnn2Error, ReadError, brief, preview

FilePath = str | os.PathLike[str]

MAX_BYTES = 2**32
_CHUNK = 2**18
_PIECE = 2**12


def as_path(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise Kpnn2Error(f"Expected the path of a file, not {type(path).__name__}.")
    return Path(path).expanduser()


def _open_zip(path: Path, mode: str) -> IO[bytes]:
    with ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not (n.endswith("/") or "__MACOSX" in n)]
        if len(names) != 1:
            raise BadZipFile(f"it holds {preview(names) or 'nothing'}; unpack one file")
        return archive.open(names[0])


def _composed(data: bytes) -> bytes:
    """UTF-8 in NFC. Most lines are ASCII, which is much quicker to tell than to decode."""
    start = 0
    while start < len(data):
        end = data.find(b"\n", start + _PIECE) + 1 or len(data)
        if not (lines := data[start:end]).isascii():
            text = lines.decode(errors="replace")
            if "\N{REPLACEMENT CHARACTER}" in text or not unicodedata.is_normalized("NFC", text):
                return unicodedata.normalize("NFC", data.decode()).encode()
        start = end
    return data


_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": igzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
}
_DAMAGE = OSError, EOFError, RuntimeError, BadZipFile, lzma.LZMAError, zlib.error, isal_zlib.error


class Source:
    """``format`` is the extension in lower case, without that of the compression."""

    # What the numbers in errors count.
    unit = "line"

    def __init__(self, path: FilePath) -> None:
        self.path = as_path(path)
        self.name = brief(self.path.name)
        if os.path.isdir(self.path):
            raise ReadError(f"There is no file {brief(str(path))}: it is a folder. Name one file.")
        if not os.path.exists(self.path):
            raise ReadError(f"There is no file {brief(str(path))}. Check its name and folder.")
        suffix = self.path.suffix.lower()
        self._open = _OPENERS.get(suffix, open)
        self.format = Path(self.path.stem).suffix.lower() if suffix in _OPENERS else suffix

    def error(
        self, message: str, line: int | None = None, offenders: Iterable[object] = ()
    ) -> ReadError:
        place = self.name if line is None else f"{self.name}, {self.unit} {line}"
        return ReadError(f"{place}: " + message, offenders)

    def damaged(self, cause: BaseException, expected: str) -> ReadError:
        """For the exception of a library that could not read the file."""
        reason = " ".join(str(cause).split())[:300]
        return self.error(f"It cannot be read as {expected} ({reason}). Fetch or export it again.")

    def read_bytes(self) -> bytes:
        size = self.path.stat().st_size
        try:
            with self._open(self.path, "rb") as stream:
                # A small file fits this first piece, which is then never copied.
                data = io.BytesIO(stream.read(min(4 * size, 16 * _CHUNK)))
                size = max(size, data.seek(0, io.SEEK_END))
                while size <= MAX_BYTES and (chunk := stream.read(_CHUNK)):
                    data.write(chunk)
                    size = data.tell()
        except _DAMAGE as cause:  # type: ignore[misc]
            raise self.damaged(cause, f"a {self.path.suffix or 'text'} file") from None
        if size > MAX_BYTES:
            raise self.error(
                f"It holds more than the limit of {MAX_BYTES // 2**30} GiB. Split it, or store "
                "data as h5ad."
            )
        return data.getvalue()

    def read_text(self) -> str:
        """With every line end as ``\\n``."""
        text = self.read_utf8().decode()
        return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text

    def read_utf8(self) -> bytes:
        """Valid UTF-8, with accents composed. Lines end in ``\\n`` or ``\\r\\n``."""
        data = self.read_bytes()
        try:
            if b"\0" in data:
                raise UnicodeDecodeError("utf-8", data, data.index(0), 0, "")
            if not data.isascii():
                data = _composed(data.removeprefix(codecs.BOM_UTF8))
        except UnicodeDecodeError as cause:
            raise self.error(
                "This is not UTF-8 text. Save the file as UTF-8 (in Excel: 'CSV UTF-8'), or give "
                "a compressed or binary file its usual extension.",
                cause.object.count(b"\n", 0, cause.start) + 1,
            ) from None
        if not data or data.isspace():
            raise self.error("The file is empty. Fetch or export it again.")
        is_old_mac = (end := data.find(b"\r")) >= 0 and data[end + 1 : end + 2] != b"\n"
        return b"\n".join(data.splitlines()) + b"\n" if is_old_mac else data

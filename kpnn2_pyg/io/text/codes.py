"""Names that look like numbers, and would lose something as numbers."""

import re
from collections.abc import Collection
from contextlib import suppress

# Leading zeros, or more digits than a float holds.
CODE = r"^[+-]?(0[\dxX]|\d{16,}$)"
_MEASURED = re.compile(r"[.,]0\d|[eE][+-]|^[-\N{MINUS SIGN}].*[.,]")
_PART = re.compile(r"\+?\d?[.,](\d+)")
_SPARE_COUNT = 20


def merging_names(texts: Collection[str]) -> tuple[str, str] | None:
    """Two of these distinct texts that are one number but may be two names, as 1.1 and 1.10.

    1.0 beside 1 and .5 beside 0.5 are one number, and so is everything among measurements.
    """
    if any(_is_measured(text, len(texts)) for text in texts):
        return None
    seen: dict[float, tuple[str, str]] = {}
    for text in texts:
        if digits := re.sub(r"[.,]0$|\D", "", text).lstrip("0"):
            with suppress(ValueError):
                first, its_digits = seen.setdefault(float(text.replace(",", ".")), (text, digits))
                if digits != its_digits:
                    return first, text
    return None


def _is_measured(text: str, count: int) -> bool:
    """Names count up from 1.0 or 1.1. So none is 1.05, -1.5 or 1e-3, nor 0.50 among a few."""
    part = _PART.fullmatch(text)
    return bool(_MEASURED.search(text) or (part and float(part[1]) > 2 * count + _SPARE_COUNT))

"""Why names in the data fail to match those of a prior. Nothing here renames anything."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kpnn2_pyg.arguments import repeated
from kpnn2_pyg.errors import Message, Option, advice, brief, preview

_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|sept|oct|nov|dec"
_DATE = re.compile(
    rf"X?\d\d?[-.]({_MONTH})([-.]\d+)?|({_MONTH})-\d\d|\d{{4}}-\d\d-\d\d([T ]00:00:00)?|"
    r"\d\d?/\d\d?/\d{2,4}",
    re.IGNORECASE,
)
_VERSION = re.compile(r"^((?:ENS[A-Z]*|[NX][MRP]_)\d+)\.\d+$|^(\d+)\.0$|^(.+?)(?: \(\d+\)|\|\d+)$")
_NOT_IN_R = re.compile(r"[^\w.]")
_ID_KINDS = {
    "Ensembl IDs": re.compile(r"ENS[A-Z]*\d{11}(\.\d+)?"),
    "UniProt accessions": re.compile(
        r"([OPQ]\d[A-Z0-9]{3}\d|[A-NR-Z]\d([A-Z][A-Z0-9]{2}\d){1,2})(-\d+)?"
    ),
    "numbers, such as Entrez IDs": re.compile(r"\d+"),
    "probe IDs": re.compile(r"\S+_[as]t|ILMN_\d+|A_\d\d_P\d+|cg\d{8}|TC\d+\.\w+\.\d"),
    "RefSeq IDs": re.compile(r"[NX][MRP]_\d+(\.\d+)?"),
}
_RESTORE = advice("<restore_names>")
_IGNORE_CASE = Option("ignore_case", "True", "restore_names with `ignore_case=True`")
_SAMPLED = 200
# With this many unmatched names on both sides for each match, the matches are likely to be chance.
_CHANCE = 30
_FEW_MATCHES = (
    "So few matches on both sides suggest two kinds of ID. If they are real, keep only those "
    "features of the data."
)


def _without_version(name: str) -> str:
    name = name.strip()
    return name if name.isalnum() else _VERSION.sub(r"\1\2\3", name)


def _as_in_r(name: str) -> str:
    """What R's ``make.names`` gives."""
    if not name.isalnum():
        name = _NOT_IN_R.sub(".", name.strip())
    return name if name[:1].isalpha() else "X" + name


def _without_case(name: str) -> str:
    return _as_in_r(_without_version(name)).upper()


@dataclass(frozen=True)
class Respelling:
    """Two names with the same ``key`` are likely to be one."""

    key: Callable[[str], str]
    cause: str
    fix: str = _RESTORE


CASE = Respelling(
    _without_case,
    "in letter case, as mouse and human symbols do",
    advice(
        "a prior of the right species, <map_ids> with a table of orthologues, or {}", _IGNORE_CASE
    ),
)
RESPELLINGS = (
    Respelling(_without_version, "by spaces, a version number or an appended ID"),
    Respelling(_as_in_r, "in punctuation, as R rewrites it"),
    CASE,
)


@dataclass(frozen=True)
class NearMisses:
    """``pairs`` maps names in the data to the names that they probably stand for."""

    respelling: Respelling
    pairs: dict[str, str]

    def __str__(self) -> str:
        return advice("{}: use {}.", self.finding, self.respelling.fix)

    @property
    def finding(self) -> str:
        written, meant = next(iter(self.pairs.items()))
        count = len(self.pairs)
        return (
            f"{count:,} {'name differs' if count == 1 else 'names differ'} only "
            f"{self.respelling.cause} ({brief(written)} for {brief(meant)})"
        )


def near_misses(missing: Iterable[str], unused: Iterable[str]) -> list[NearMisses]:
    """The one-to-one pairs between unmatched names of the prior and of the data, by cause."""
    missing, unused, found = list(missing), list(unused), []
    for respelling in RESPELLINGS if missing and unused else ():
        meant, written = (_by_key(names, respelling.key) for names in (missing, unused))
        if pairs := {name: meant[key] for key, name in written.items() if key in meant}:
            found.append(NearMisses(respelling, pairs))
            taken = set(pairs.values())
            missing = [name for name in missing if name not in taken]
            unused = [name for name in unused if name not in pairs]
    return found


def _by_key(names: list[str], key: Callable[[str], str]) -> dict[str, str]:
    keys = list(map(key, names))
    unique = dict(zip(keys, names, strict=True))
    if len(unique) < len(keys):
        unique = {key: unique[key] for key, count in Counter(keys).items() if count == 1}
    return unique


def alike_names(names: Sequence[str]) -> list[str]:
    """The names that differ from another only in letter case, side by side."""
    keys = list(map(str.casefold, names))
    if len(set(keys)) == len(keys):
        return []
    twice = set(repeated(keys))
    return [name for key, name in sorted(p for p in zip(keys, names, strict=True) if p[0] in twice)]


def excel_dates(names: Iterable[str]) -> list[str]:
    return list(filter(_DATE.fullmatch, names))


def dates_hint(dates: Sequence[str], where: str) -> str:
    return (
        f"{preview(dates[:3])} in the {where} may be symbols that Excel turned into dates (MARCH1 "
        "becomes 1-Mar): export that column again as text."
    )


class Mismatch:
    """What the unmatched names of a prior (``missing``) and of the data (``unused``) show.

    ``matched`` counts the names that did match, and ``sinks`` are the prior's last nodes.

    Attributes
    ----------
    hints
        The two likeliest causes, each with its fix.
    damage
        The causes that cannot be chance, unlike a few names that differ in letter case.
    is_fatal
        Whether hardly any name matched, or fewer than would with the likeliest cause mended.
    """

    def __init__(
        self, missing: Sequence[str], unused: Sequence[str], matched: int, sinks: Iterable[str] = ()
    ) -> None:
        causes: list[tuple[int, str]] = []
        self.damage: list[str] = []
        if len(ends := sorted(set(sinks).intersection(unused))) > matched:
            hint = (
                f"{len(ends):,} of the data's names, such as {brief(ends[0])}, are where the prior "
                "ends, so it may point the wrong way: swap source and target."
            )
            causes.append((len(ends), hint))
        for misses in near_misses(missing, unused):
            causes.append((len(misses.pairs), str(misses)))
            self.damage += [str(misses)] * (misses.respelling is not CASE)
        if missing and unused and 10 * matched < len(unused):
            theirs, ours = _id_kind(unused), _id_kind(missing)
            if theirs != ours:
                hint = (
                    f"The data have {theirs} ({brief(unused[0])}) and the prior has {ours} "
                    f"({brief(missing[0])}): "
                    + advice("translate the prior with <map_ids> and a table of IDs.")
                )
                causes.append((0, hint))
        for names, where in ((unused, "data"), (missing, "prior")):
            if missing and (dates := excel_dates(names)):
                causes.append((0, dates_hint(dates, where)))
                self.damage.append(causes[-1][1])
        causes.sort(key=lambda cause: -cause[0])
        self.hints = [hint for _, hint in causes[:2]]
        is_chance = 0 < _CHANCE * matched < min(len(missing), len(unused))
        if is_chance and not causes:
            self.hints = [_FEW_MATCHES]
        self.is_fatal = matched == 0 or is_chance or any(count > matched for count, _ in causes)
        self.missing, self.unused, self.matched = missing, unused, matched

    def summary(self) -> str:
        fix = Message(" ").join(self.hints) or (
            "Names are matched exactly, and edges must run from what is measured to what is "
            "computed."
        )
        count = f"Only {self.matched:,}" if self.matched else "None"
        return (
            f"{count} of the data's names matched the prior's inputs. The data have "
            f"{preview(self.unused[:3]) or 'no names'}; the prior has "
            f"{preview(self.missing[:3]) or 'no inputs'}. " + fix
        )


def _id_kind(names: Sequence[str]) -> str:
    sample = names[:: len(names) // _SAMPLED + 1]
    for kind, pattern in _ID_KINDS.items():
        if 2 * sum(1 for name in sample if pattern.fullmatch(name)) > len(sample):
            return kind
    return "symbols"

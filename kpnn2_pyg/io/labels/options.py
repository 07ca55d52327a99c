"""What a reader of labels is told."""

from collections.abc import Iterable
from dataclasses import dataclass

from kpnn2_pyg.errors import advice
from kpnn2_pyg.io.source import Source
from kpnn2_pyg.io.text.grid import Column


@dataclass(frozen=True)
class LabelOptions:
    """The arguments of `read_labels`, checked."""

    samples: list[str] | None
    column: Column | None
    index: Column | None
    by_position: bool
    skip_absent: bool
    restore_names: bool
    missing: Iterable[str] | None
    as_text: bool | None
    header: bool | None
    decimal: str | None
    sep: str | None
    sheet: str | int | None

    def refuse_those_for_tables(self, file: Source) -> None:
        if (self.header, self.decimal, self.sep, self.sheet) != (None,) * 4:
            fault = "`header=`, `decimal=`, `sep=` and `sheet=` are for tables. Leave them out."
            raise file.error(advice(fault))

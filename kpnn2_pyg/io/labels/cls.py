"""GSEA's CLS files: the class of each sample, in the order of the data."""

import pandas as pd

from kpnn2_pyg.errors import AlignmentError, advice, preview
from kpnn2_pyg.io.labels.options import LabelOptions
from kpnn2_pyg.io.labels.values import stored_labels
from kpnn2_pyg.io.source import Source


def read_cls(file: Source, options: LabelOptions) -> pd.Series:
    options.refuse_those_for_tables(file)
    if (options.column, options.index) != (None, None):
        raise file.error(advice("A CLS file has no columns. Leave out `column=` and `index=`."))
    lines = [line.strip() for line in file.read_text().splitlines() if line.strip()]
    sizes = lines[0].split()
    if len(lines) < 3 or len(sizes) != 3 or not lines[1].startswith("#"):
        raise file.error(
            "A CLS file of classes has a line with three numbers, a line with # and the classes, "
            "and a line with a class per sample. Correct it, or give the labels as a table."
        )
    classes, labels = lines[1][1:].split(), " ".join(lines[2:]).split()
    used = list(dict.fromkeys(labels))
    if sizes[:2] != [str(len(labels)), str(len(classes))] or len(used) != len(classes):
        raise file.error(
            f"It announces {sizes[0]} samples in {sizes[1]} classes, but names {len(classes):,} "
            f"classes and puts {len(labels):,} samples in {len(used):,}. Correct it.",
            1,
        )
    if set(used) != set(classes):
        # Some programs take codes in the order of their appearance, and others by their value.
        are_rising = not all(map(str.isdecimal, used)) or used == sorted(used, key=int)
        if not are_rising or not set(used).isdisjoint(classes):
            raise file.error(
                f"Programs differ on which of {preview(used)} is which of {preview(classes)}. "
                "Write the names of the classes in the last line."
            )
        labels = [classes[used.index(label)] for label in labels]
    if (samples := options.samples) is not None and len(samples) != len(labels):
        raise AlignmentError(
            f"{file.name} has {len(labels):,} labels for {len(samples):,} samples, and does not "
            "name them. Give all the samples that it was written for, in their order."
        )
    return stored_labels(pd.Series(labels, samples, dtype=object), options.missing, options.as_text)

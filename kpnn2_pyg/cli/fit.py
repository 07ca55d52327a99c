"""``kpnn2-pyg fit``."""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kpnn2_pyg.cli import inputs, labels
from kpnn2_pyg.cli.flags import Flags, switch, valued
from kpnn2_pyg.cli.related import check_groups
from kpnn2_pyg.errors import options_spelled

if TYPE_CHECKING:
    from kpnn2_pyg.analysis.workflow.study import Study

SHAPING = Flags(
    min_size=valued("--min-size", "remove sets with fewer measured inputs", int),
    max_size=valued("--max-size", "remove sets with more measured inputs", int),
    depth=valued("--depth", "keep this many levels of sets, from the top", int),
    cyclic=switch("--cyclic", "the prior has feedback loops"),
    counts=inputs.COUNTS,
    drop_class=valued("--drop-class", "a class to leave out; repeatable", action="append"),
)
TRAINING = Flags(
    task=valued("--task", "for labels of whole numbers", choices=["classification", "regression"]),
    reference=valued("--reference", "the control class, to compare each other class with"),
    folds=valued("--folds", "parts of the samples, each held out in turn (5 if possible)", int),
    repeats=valued("--repeats", "repeats with new folds and weights (3)", int),
    steps=valued(
        "--steps", "optimiser steps, where a model needs any (grows with the samples)", int
    ),
    seed=valued("--seed", "for the permutations, the folds and the weights (0)", int),
    n_jobs=valued("--jobs", "processes, or -1 for one per core (1); changes no result", int),
    device=valued("--device", "cpu (the default), cuda, cuda:1, ..."),
)
ABOUT = "find the nodes of a prior that go with the labels; write a report and a model"
USAGE = "%(prog)s --prior FILE --data FILE --labels FILE|COLUMN --out FOLDER [options]"


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--prior", required=True, metavar="FILE", help=f"a file, or '{inputs.BUILT_IN_PRIOR}'")
    add("--data", required=True, metavar="FILE", help="a table of measurements, or h5ad")
    add("--labels", required=True, metavar="FILE|COLUMN", help="a file, or a column of the data")
    add("--out", required=True, metavar="FOLDER", type=Path, help="for the results")
    related = parser.add_mutually_exclusive_group()
    related.add_argument(
        "--groups",
        metavar="FILE|COLUMN",
        help="the donor or cell line of each sample: a file, or a column of the labels or data",
    )
    related.add_argument(
        "--no-groups",
        action="store_true",
        help="take the samples as independent, although a donor or the like repeats",
    )
    add(
        "--covariates",
        metavar="FILE|COLUMN",
        action="extend",
        nargs="+",
        default=[],
        help="what the test allows for, such as batch, sex or age; each is given like --groups",
    )
    SHAPING.add_to(parser.add_argument_group("preparing the prior and the data"))
    TRAINING.add_to(parser.add_argument_group("training"))
    inputs.add_prior_flags(parser)
    inputs.add_data_flags(parser)
    labels.add_flags(parser)


def run(options: Namespace) -> int:
    from kpnn2_pyg.analysis.workflow import fitting
    from kpnn2_pyg.analysis.workflow.study import prepare

    folder = options.out.expanduser()
    given = options.prior, options.data, options.labels, options.groups
    fitting.check_folder(
        folder, filter(None, [*given, *options.covariates, options.map_ids, options.mapping])
    )
    edges = inputs.read_prior(options)
    ids = inputs.read_ids(options, edges)
    table = inputs.read_data(
        options, edges, labels.columns_in_data(options), labels.sample_names(options), ids
    )
    table, y, groups, covariates = labels.read(options, table)
    matching = partial(prepare, match=not options.ignore_case, ids=ids, merging=options.repeats_as)
    with options_spelled(inputs.DATA.spell):
        study = SHAPING.call(matching, options, edges, table, y, groups, options.layer, covariates)
    study.notes.extend(check_groups(options, table, study))
    study = replace(study, notes=inputs.DATA.spelled(SHAPING.spelled(study.notes)))
    named = *given, ", ".join(options.covariates)
    titles = zip(("Prior", "Data", "Labels", "Groups", "Covariates"), named, strict=True)
    return run_study(study, folder, {title: name for title, name in titles if name}, options)


def run_study(study: "Study", folder: Path, sources: Mapping[str, str], options: Namespace) -> int:
    from kpnn2_pyg.analysis.workflow import fitting

    for name, share in study.coverage.items():
        print(f"{name}: {share}", flush=True)
    for note in study.notes:
        print(f"note: {note}", flush=True)
    sources = {**sources, "Command": shlex.join(["kpnn2-pyg", *options.arguments])}
    with options_spelled(TRAINING.spell):
        ranking = fitting.fit(study, folder, sources, **TRAINING.given(options))
    print("", *fitting.summary(study, ranking), sep="\n")
    print(f"\nWrote {', '.join(fitting.FILES)}.\nOpen {folder / fitting.REPORT} in a browser.")
    return 0

"""``kpnn2-pyg predict``."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from kpnn2_pyg.analysis.workflow import CHECKPOINT
from kpnn2_pyg.cli import inputs
from kpnn2_pyg.cli.flags import Flags, switch
from kpnn2_pyg.errors import Kpnn2Error, options_spelled
from kpnn2_pyg.io.notes import notes_of
from kpnn2_pyg.io.tables.cell_ranger import data_source
from kpnn2_pyg.io.writing import check_file, naming, replacing_file, write_csv

PREDICTING = Flags(
    fill_missing=switch("--fill-missing", "read inputs that the data lack as their training mean"),
    counts=inputs.COUNTS,
)
ABOUT = "apply the model from fit to new samples"
USAGE = "%(prog)s --checkpoint FOLDER|FILE --data FILE [--out FILE] [options]"


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--checkpoint",
        required=True,
        type=Path,
        metavar="FOLDER|FILE",
        help=f"the results of fit, or their {CHECKPOINT}",
    )
    add("--data", required=True, metavar="FILE", help="a table of measurements, or h5ad")
    add("--out", type=Path, metavar="FILE", help="a CSV file; by default the table is printed")
    PREDICTING.add_to(parser)
    inputs.add_data_flags(parser)


def _show(note: str) -> None:
    print(f"note: {note}", file=sys.stderr)


def run(options: Namespace) -> int:
    from kpnn2_pyg.analysis.workflow.prediction import StoredPredictor, predict

    checkpoint = options.checkpoint.expanduser()
    read = checkpoint, checkpoint / CHECKPOINT, Path(options.data).expanduser()
    if options.out is not None and check_file(options.out) in map(Path.resolve, read):
        raise Kpnn2Error(f"--out would replace '{options.out}', which is read. Name another file.")
    model = StoredPredictor.find(checkpoint)
    if options.layer is None and data_source(options.data).format == ".h5ad":
        options.layer = model.origin.layer
        if options.layer not in (None, "X"):
            about = "as in training; --layer X chooses the main matrix"
            print(f"note: reading layer '{options.layer}', {about}.", file=sys.stderr)
    data = inputs.read_data(options, model.spec, ids=model.origin.ids)
    for note in inputs.DATA.spelled(notes_of(data)):
        _show(note)
    with options_spelled(inputs.DATA.spell):
        table = PREDICTING.call(predict, options, model, data, _show)
    if options.out is None:
        with naming("standard output"):
            write_csv(table, sys.stdout)
            sys.stdout.flush()
        return 0
    with replacing_file(options.out) as draft:
        write_csv(table, draft)
    print(f"Wrote predictions for {len(table):,} samples to {options.out}.")
    return 0

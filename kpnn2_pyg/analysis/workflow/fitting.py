"""From a study to a folder of results."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from kpnn2_pyg.analysis.pictures.graphml import check_names, write_graphml
from kpnn2_pyg.analysis.pictures.selection import SIGNIFICANT, leaders, ranked, target_title
from kpnn2_pyg.analysis.pictures.text import printable
from kpnn2_pyg.analysis.prediction.training import fit_predictor
from kpnn2_pyg.analysis.ranking.driving import Drivers
from kpnn2_pyg.analysis.ranking.nodes import rank_nodes
from kpnn2_pyg.analysis.ranking.stored import MEASURES, target_names
from kpnn2_pyg.analysis.workflow import CHECKPOINT
from kpnn2_pyg.analysis.workflow.prediction import StoredPredictor
from kpnn2_pyg.analysis.workflow.report import is_report, report_html
from kpnn2_pyg.analysis.workflow.study import Study
from kpnn2_pyg.analysis.workflow.verdict import judge
from kpnn2_pyg.checkpoint.store import save_checkpoint
from kpnn2_pyg.errors import Kpnn2Error, preview
from kpnn2_pyg.io.writing import check_writable, naming, replacing, write_csv
from kpnn2_pyg.nn.linear.weights import weight_table

REPORT = "report.html"
FILES = (REPORT, "nodes.csv", "edges.csv", "network.graphml", "ranking.nc", CHECKPOINT)

_PRINTED = 3
_THEMES_WITH_DRIVERS = 25
_FURTHER_COLUMNS = ("balance", "correlation", "p_chance", "p_competitive", "combination")


def check_folder(folder: Path, inputs: Iterable[Any] = ()) -> None:
    """Refuse a folder that cannot be written, or where results would replace other files."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise Kpnn2Error(f"'{existing}' is not a folder. Choose another place for the results.")
    check_writable(existing)
    taken = [name for name in FILES if os.path.lexists(folder / name)]
    read = {Path(path).expanduser().resolve() for path in inputs}
    if is_report(folder / REPORT):
        taken = [n for n in taken if not (folder / n).is_file() or (folder / n).resolve() in read]
    if taken:
        raise Kpnn2Error(
            f"The results would replace {preview(taken)} in '{folder}', which this run reads or "
            "which no earlier run wrote. Choose another folder, or move those files.",
            taken,
        )


def fit(study: Study, folder: Path, sources: Mapping[str, str], **settings: Any) -> xr.Dataset:
    """Rank, train on all samples, and write `FILES`. ``settings`` are those of `rank_nodes`.

    ``sources`` says where the study came from, for the report.
    """
    check_names(study.spec)
    arguments = study.spec, study.table, study.outcome
    ranking = rank_nodes(
        *arguments,
        groups=study.groups,
        covariates=study.covariates,
        within=study.within,
        **settings,
    )
    ranking.attrs["counts"] = study.normalisation.method
    shared = settings.keys() & {"task", "reference", "steps", "seed", "device"}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* lies far outside the others")  # said once already
        trained = fit_predictor(*arguments, **{key: settings[key] for key in shared})
    model = StoredPredictor.of(trained, study.origin)
    model.normalisation = study.normalisation
    page = report_html(study, ranking, model, sources)

    check_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    writers: dict[str, Callable[[Path], Any]] = {
        REPORT: lambda path: path.write_text(page, encoding="utf-8", errors="replace"),
        "nodes.csv": lambda path: write_csv(_node_table(ranking), path),
        "edges.csv": lambda path: write_csv(_edge_table(model), path),
        "network.graphml": lambda path: write_graphml(path, model, ranking),
        "ranking.nc": lambda path: ranking.to_netcdf(path, engine="scipy"),
        CHECKPOINT: lambda path: save_checkpoint(path, model),
    }
    # The report marks the folder as ours, and the model marks the results as whole.
    with replacing(folder, first=REPORT, last=CHECKPOINT) as draft:
        for name, write in writers.items():
            with naming(folder / name):
                write(draft / name)
    return ranking


def summary(study: Study, ranking: xr.Dataset) -> Iterator[str]:
    """The gist of the report, as lines for a terminal."""
    verdict = judge(ranking, study.labels)
    yield from (f"Did the prior help? {verdict.headline}", verdict.detail, "")
    yield f"Top themes by score (* q < {SIGNIFICANT}), with their direction and strongest inputs:"
    drivers = Drivers(ranking)
    for target in target_names(ranking):
        yield f"  {printable(target_title(ranking, target))}"
        for node in leaders(ranking, target, _PRINTED).itertuples():
            name = node.label if node.label == node.Index else f"{node.label} ({node.Index})"
            mark = "*" if node.q < SIGNIFICANT else " "
            inputs = ", ".join(drivers.strongest(str(node.Index), target, _PRINTED))
            yield f"    {node.score:5.2f}{mark} {node.direction:5} {printable(f'{name}: {inputs}')}"


def _node_table(ranking: xr.Dataset) -> pd.DataFrame:
    """For each target, first a row per theme, and then the other nodes."""
    drivers, tables = Drivers(ranking), {}
    for target in target_names(ranking):
        table, part = ranked(ranking, target), ranking.sel(target=target)
        table["leads_theme"] = table["theme"] == table.index
        table["theme_label"] = table["theme"].map(table["label"])
        table = table.sort_values("leads_theme", ascending=False, kind="stable")
        named = table.index[:_THEMES_WITH_DRIVERS]
        inputs = ["; ".join(drivers.strongest(node, target)) for node in named]
        others = {name: part[name].to_series() for name in _FURTHER_COLUMNS}
        tables[target] = table.assign(drivers=pd.Series(inputs, named), **others)
    table = pd.concat(tables, names=["target"]).reset_index()
    first = ["target", "node", "label", *MEASURES, "direction", "drivers", "leads_theme", "theme"]
    first.append("theme_label")
    return table[first + [column for column in table if column not in first]]


def _edge_table(model: StoredPredictor) -> pd.DataFrame:
    spec = model.spec
    table = weight_table(model)[["source", "target", "weight"]]
    labels = {f"{end}_label": table[end].map(spec.labels) for end in ("source", "target")}
    table = table.assign(**labels)
    if spec.registry.signs.any():
        ends = (spec.registry.positions(table[end]) for end in ("source", "target"))
        table["sign"] = spec.registry.signs[spec.registry.find_edges(*ends)]
    return table.sort_values(["target", "source"])

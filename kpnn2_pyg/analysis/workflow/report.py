"""One page, with its pictures inside it, that says what a ranking found."""

import base64
import io
import warnings
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from kpnn2_pyg.analysis.pictures.network import plot_subnetwork
from kpnn2_pyg.analysis.pictures.scores import plot_heatmap, plot_ranking, plot_size
from kpnn2_pyg.analysis.pictures.selection import SIGNIFICANT, leaders, ranked, target_title
from kpnn2_pyg.analysis.pictures.weights import PROBES
from kpnn2_pyg.analysis.prediction.predictor import Predictor
from kpnn2_pyg.analysis.ranking.driving import Drivers
from kpnn2_pyg.analysis.ranking.stored import target_names
from kpnn2_pyg.analysis.workflow.study import Study
from kpnn2_pyg.analysis.workflow.verdict import METRICS, MODELS, judge
from kpnn2_pyg.errors import Kpnn2Error

_MARK = b'<meta name="generator" content="kpnn2-pyg'
_TOP = 10
_OTHERS_SHOWN = 4
# With more targets than this, each gets its table only.
_MOST_PICTURED = 30


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK in file.read(512)


def report_html(
    study: Study, ranking: xr.Dataset, model: Predictor, sources: Mapping[str, str]
) -> str:
    import jinja2
    import matplotlib.style

    targets, performance = target_names(ranking), ranking["performance"]
    rows = np.random.default_rng(0).permutation(len(study.table))[:PROBES]
    probes = study.table.take(rows, study.spec.input_nodes).frame()
    with matplotlib.style.context(["default", {"svg.fonttype": "none", "svg.hashsalt": "0"}]):
        pictured = len(targets) <= _MOST_PICTURED
        drivers = Drivers(ranking)
        sections = [_section(ranking, drivers, model, probes, t, pictured) for t in targets]
        heatmap = _image(plot_heatmap, ranking) if len(targets) > 1 else None
        sizes = _image(plot_size, ranking)
    settings = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    settings.filters.update(count="{:,}".format, small=_small)
    template = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    return settings.from_string(template).render(
        run=ranking.attrs,
        study=study,
        sources=sources,
        verdict=judge(ranking, study.labels),
        metrics=[METRICS.get(name, name) for name in performance["metric"].to_numpy()],
        performance={
            title: performance.sel(model=name).transpose("metric", "repeat").to_numpy()
            for name, title in MODELS.items()
        },
        classes=None if model.classes is None else _class_sizes(study),
        sections=sections,
        heatmap=heatmap,
        sizes=sizes,
        nodes=ranking.sizes["node"],
        level=SIGNIFICANT,
        signed=bool(study.spec.registry.signs.any()),
    )


def _section(
    ranking: xr.Dataset, drivers: Drivers, model: Predictor, data: Any, target: str, pictured: bool
) -> dict[str, Any]:
    table = ranked(ranking, target)
    rows = leaders(ranking, target, _TOP).reset_index().to_dict("records")
    for row in rows:
        theme = table[table["theme"] == row["theme"]].drop(row["node"])
        row["alike"] = theme["label"].head(_OTHERS_SHOWN).tolist()
        row["others_passed"] = int((theme["q"] < SIGNIFICANT).sum())
        row["drivers"] = drivers.strongest(row["node"], target)
        row["combination"] = bool(ranking["combination"].loc[target, row["node"]])
    return {
        "title": target_title(ranking, target),
        "passed": int((table["q"] < SIGNIFICANT).sum()),
        "themes": table["theme"][table["q"] < SIGNIFICANT].nunique(),
        "best_p": float(ranking["perfect_p"].sel(target=target)),
        "rows": rows,
        "dots": pictured and _image(plot_ranking, ranking, target, top=_TOP),
        "network": pictured and _image(plot_subnetwork, ranking, model, target, data=data),
    }


def _image(plot: Any, *arguments: Any, **options: Any) -> dict[str, Any] | None:
    """A picture as SVG, or None if it would hold too many nodes."""
    with warnings.catch_warnings():
        # The browser draws the text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        try:
            figure = plot(*arguments, **options)
        except Kpnn2Error:
            return None
        figure.savefig(image := io.BytesIO(), format="svg", dpi=150, metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
    return {"source": source, "width": round(figure.get_figwidth() * 104)}


def _class_sizes(study: Study) -> dict[str, int]:
    sizes = study.labels.value_counts()
    return {f"{k:.15g}" if isinstance(k, float) else str(k): n for k, n in sizes.items() if n}


def _small(value: float) -> str:
    return f"{value:.3f}" if value >= 0.001 else f"{value:.0e}"

"""Whether the prior helped, in words."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

METRICS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "r2": "R\N{SUPERSCRIPT TWO}",
    "pearson": "Pearson r",
    "concordance": "concordance",
}
MODELS = {
    "prior": "Network on the prior",
    "rewired": "Network on a randomly rewired prior",
    "linear": "Linear model, without a prior",
}
_MAIN_METRIC = {
    "binary": "auc",
    "multiclass": "balanced_accuracy",
    "continuous": "r2",
    "survival": "concordance",
}


@dataclass(frozen=True)
class Verdict:
    """Differences in ``metric`` below ``margin`` count as none. A guide, not a test."""

    headline: str
    detail: str
    metric: str
    margin: float


def judge(ranking: xr.Dataset, labels: pd.Series) -> Verdict:
    metric = _MAIN_METRIC[ranking.attrs["task"]]
    values = ranking["performance"].sel(metric=metric)
    mean = values.mean("repeat").to_series()
    chance, error = _chance_and_error(ranking, labels)
    margin = max(error, float(values.std("repeat").max()) * 2, 0.01)
    own, rewired, linear = mean["prior"], mean["rewired"], mean["linear"]
    detail = (
        f"On samples held out of training, {METRICS[metric]} is {own:.3f} with the prior, "
        f"{rewired:.3f} with a rewired prior and {linear:.3f} for a linear model; guessing gives "
        f"{chance:.3g}."
    )
    # Unlike the other metrics, r2 hardly ever exceeds chance without a signal.
    if own < chance + margin * (1 if metric == "r2" else 2):
        headline = "The network does not predict clearly better than guessing."
        if own > (1 + chance) / 2:
            headline = "There are too few independent samples to tell."
    else:
        helped = "Yes" if own - linear >= -margin else "In part"
        wiring = _compared(own - rewired, margin, (helped, "Not measurably", "No"))
        headline = (
            f"{wiring}: the network predicts {_compared(own - rewired, margin)} one with random "
            f"wiring, and {_compared(own - linear, margin)} a linear model."
        )
    return Verdict(headline, detail, METRICS[metric], margin)


def _chance_and_error(ranking: xr.Dataset, labels: pd.Series) -> tuple[float, float]:
    """The metric without a signal, and roughly its standard error with these samples."""
    samples, units = ranking.attrs["n_samples"], ranking.attrs["n_groups"]
    if ranking.attrs["task"] == "continuous":
        return 0.0, units**-0.5
    if ranking.attrs["task"] == "survival":
        return 0.5, 0.4 * units**-0.5
    sizes = labels.astype(str).value_counts().to_numpy() * units / samples
    return 1 / len(sizes), float(0.5 * np.sqrt(np.sum(1 / np.maximum(sizes, 1))) / len(sizes))


def _compared(
    difference: float,
    margin: float,
    words: tuple[str, str, str] = ("better than", "about as well as", "worse than"),
) -> str:
    return words[0] if difference > margin else words[1] if difference >= -margin else words[2]

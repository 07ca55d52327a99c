"""Times to an event, some of which were cut short."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.errors import Kpnn2Error, advice, preview
from kpnn2_pyg.registry import Indices

# Words for an event and for its absence, also as in cBioPortal's "1:DECEASED".
_EVENT_WORDS = {
    **dict.fromkeys(["1", "true", "yes", "dead", "deceased", "died", "death", "event"], True),
    **dict.fromkeys(["0", "false", "no", "alive", "living", "censored"], False),
}


@dataclass(frozen=True, eq=False)
class Survival:
    """A time to an event, as the outcome of `rank_nodes` or `fit_predictor`.

    Parameters
    ----------
    time
        How long each sample was followed: a Series, an ``obs`` column's name, or an array.
    event
        Likewise, 1 or True if that time ended in the event, and 0 or False if it was censored.
        Words such as ``Dead`` and ``Alive`` are read too.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": [*"abcd"], "target": [*"PPQQ"]}))
    >>> table, risk, _ = kp.simulate(spec, "Q", samples=100)
    >>> outcome = kp.Survival(2.0**-risk, table["a"] > -1)
    >>> kp.rank_nodes(spec, table, outcome, repeats=1, progress=False).score.idxmax("node").item()
    'Q'
    """

    time: Any
    event: Any


class FollowUp(NamedTuple):
    """A `Survival` in the order of the samples."""

    times: Floats
    events: np.ndarray

    @classmethod
    def checked(cls, times: pd.Series, events: pd.Series) -> Self:
        if times.dtype.kind not in "iuf" or (times < 0).any():
            raise Kpnn2Error(advice("`time` must hold numbers from 0 up, such as days."))
        words = events.astype(str).str.lower().str.strip().str.replace(r"\.0$|:.*", "", regex=True)
        if odd := events[~words.isin(_EVENT_WORDS)].unique().tolist():
            fault = "`event` holds {}. Code an event as 1, and a censored time as 0."
            raise Kpnn2Error(advice(fault, preview(odd)), odd)
        happened = words.map(_EVENT_WORDS).to_numpy(bool)
        if happened.sum() < 2:
            raise Kpnn2Error(advice("`event` has under 2 events, so there is no risk to compare."))
        return cls(times.to_numpy(np.float64), happened)

    def steps(self, rows: Indices) -> tuple[Floats, Floats]:
        """Each time of an event among ``rows``, and the share of those at risk who had it then."""
        times, counts = np.unique(self.times[rows][self.events[rows]], return_counts=True)
        return times, counts / (len(rows) - np.searchsorted(np.sort(self.times[rows]), times))

    def excess_events(self, rows: Indices) -> Floats:
        """Per sample, the event less what the hazard in ``rows`` leads to expect by its time.

        A sum of these is the log-rank statistic.
        """
        times, hazards = self.steps(rows)
        expected = np.append(0, hazards.cumsum())[np.searchsorted(times, self.times, "right")]
        return self.events - expected

    def concordant(self, rows: Indices, risk: Floats) -> tuple[float, float]:
        """Of the pairs in which one sample had the event first: those in order, and all."""
        times, events, right, pairs = self.times[rows], self.events[rows], 0.0, 0.0
        first = np.flatnonzero(events)
        for some in np.array_split(first, 1 + len(first) * len(rows) // 2**22):
            own = times[some, None]
            is_later = (times > own) | ((times == own) & ~events)
            right += (is_later * (1 + np.sign(risk[some, None] - risk))).sum() / 2
            pairs += is_later.sum()
        return right, pairs

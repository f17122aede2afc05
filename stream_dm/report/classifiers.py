"""A classifier's curves: what it catches, what that costs, and whether its probabilities can be believed."""

from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from stream_dm import columns
from stream_dm.columns import Array
from stream_dm.models.base import ModelInput
from stream_dm.models.classify.evaluation import Evaluation
from stream_dm.models.classify.labels import TRUE, LabelEncoder
from stream_dm.models.classify.tally import Ranking
from stream_dm.operators.base import Batch
from stream_dm.report import axes
from stream_dm.report.chart import Chart, colour, legend
from stream_dm.report.history import History
from stream_dm.report.markup import counted, figure, note, number, shown, table
from stream_dm.report.section import has_event_time

_THRESHOLDS = np.arange(1, 100) / 100
_LISTED_PERCENTS = (1, 5, 10, 20, 30, 50, 70, 80, 90, 95, 99)
_CURVE_STEPS = 300
_CALIBRATION_BINS = 10
_LISTED_CLASSES = 12
_Z_95 = 1.96

_RANKING_LINES = {"average_precision": ("average precision", "c0"), "auc": ("AUC", "c2")}
_ACCURACY_LINES = {
    "majority_accuracy": ("majority", "plain dashed"),
    "repeat_last_accuracy": ("repeat last label", "c1 dashed"),
    "accuracy": ("this model", "c0"),
}


class ClassifierSection:
    def __init__(self, source: ModelInput, evaluation: Evaluation, labels: LabelEncoder) -> None:
        self._evaluation, self._labels = evaluation, labels
        self._timed = has_event_time(source)
        self._history = History()
        evaluation.watcher = self._history.add
        # Every scored row can raise an alert, whether or not its label ever comes.
        self._by_thresholds_passed = np.zeros(len(_THRESHOLDS) + 1, np.int64)
        self._first: int | None = None
        self._days = 0.0

    def watch(self, batch: Batch) -> None:
        if self._first is None:
            self._first = int(batch.places[0])
        self._days = (int(batch.places[-1]) - self._first) / axes.DAY if self._timed else 0.0
        if self._labels.boolean:
            chances = columns.floats(batch.rows.column("probability").drop_null())
            self._by_thresholds_passed += np.bincount(_THRESHOLDS.searchsorted(chances), minlength=len(_THRESHOLDS) + 1)

    def ranking(self) -> Ranking | None:
        """If there are two classes and both have come."""
        if (positive := self._evaluation.positive()) is None:
            return None
        ranking = self._evaluation.overall.ranking(positive)
        return ranking if ranking.positives.any() and ranking.negatives.any() else None

    def render(self) -> list[Element]:
        parts = [] if self._evaluation.overall.rows else [note("No scored row has got its label yet.")]
        positive = self._evaluation.positive()
        if positive is not None and (ranking := self.ranking()):
            name = self._class_name(positive)
            parts += [precision_and_recall({f"finding {name}": ranking}), _calibration(ranking, f"were {name}")]
        elif len((confidences := self._evaluation.overall.by_confidence()).probabilities):
            parts.append(_calibration(confidences, "were predicted rightly"))
        parts += self._over_time("Ranking over time", _RANKING_LINES)
        parts += self._over_time("Accuracy over time", _ACCURACY_LINES)
        if self._by_thresholds_passed.any():
            parts += self._alerts()
        elif self._evaluation.overall.rows:
            parts.append(self._classes())
        return parts

    def _class_name(self, code: int) -> str:
        return shown(self._labels.classes[code].as_py())

    def _over_time(self, title: str, lines: Mapping[str, tuple[str, str]]) -> list[Element]:
        periods = self._history.periods()
        figures = [period.tally.figures(self._evaluation.positive()) for period in periods]
        values = {name: np.array([found.get(name, np.nan) for found in figures]) for name in lines}
        if all(np.isnan(line).all() for line in values.values()):
            return []
        rows = np.array([period.tally.rows for period in periods])
        times = np.array([period.time_sum for period in periods]) / rows
        timed = self._timed and not np.isnan(times).any()
        xs = times if timed else rows.cumsum().astype(np.float64)
        chart = Chart(title, axes.progress(xs, timed, 6, "rows judged"), axes.linear(values.values()))
        for name, (_, kind) in lines.items():
            chart.line(xs, values[name], kind)
        caption = f"Each point is judged on {self._history.size:,} consecutive rows."
        return [figure(title, legend(dict(lines.values())), chart.svg, caption=caption)]

    def _alerts(self) -> list[Element]:
        scored = int(self._by_thresholds_passed.sum())
        above = scored - self._by_thresholds_passed.cumsum()[:-1]
        per = "a day" if self._days else "in 1,000 rows"
        rates = above / (self._days or scored / 1000)
        exponents = np.log10(np.where(above > 0, rates, np.nan))
        chart = Chart("Alerts by threshold", axes.unit("threshold"), axes.logarithmic(exponents, f"alerts {per}"))
        chart.line(_THRESHOLDS, exponents, "c0")
        ranking, lines = self._evaluation.overall.ranking(TRUE), []
        for at in np.array(_LISTED_PERCENTS) - 1:
            passing = ranking.probabilities > _THRESHOLDS[at]
            hits, false_alarms = ranking.positives[passing].sum(), ranking.negatives[passing].sum()
            shares = _share(hits, hits + false_alarms), _share(hits, ranking.positives.sum())
            lines.append([f"{_THRESHOLDS[at]:.2f}", f"{above[at]:,}", number(round(rates[at], 1)), *shares])
        basis = f"From {counted(scored, 'scored row')}"
        if self._days:
            basis += f" in {number(self._days)} days" if self._days >= 1 else ", scaled up from less than a day"
        listing = table(["probability >", "alerts", per, "precision", "recall"], lines)
        return [
            figure(f"Alerts {per}", chart.svg, caption=f"{basis}. Each row above the threshold is one alert."),
            figure("Choosing a threshold", listing, caption="Precision and recall count the rows that have a label."),
        ]

    def _classes(self) -> Element:
        actual, predicted, right = self._evaluation.overall.by_class
        codes = [int(code) for code in np.argsort(-actual, kind="stable") if actual[code]]
        lines = (
            [self._class_name(code), f"{actual[code]:,}", *(_share(right[code], n[code]) for n in (predicted, actual))]
            for code in codes[:_LISTED_CLASSES]
        )
        caption = f"The commonest {_LISTED_CLASSES} of {len(codes)}." if len(codes) > _LISTED_CLASSES else ""
        return figure("Classes", table(["label", "rows", "precision", "recall"], lines), caption=caption)


def precision_and_recall(rankings: Mapping[str, Ranking]) -> Element:
    chart = Chart("Precision against recall", axes.unit("recall"), axes.unit("precision"))
    names = {}
    for index, (name, ranking) in enumerate(rankings.items()):
        recalls, precisions = ranking.recalls(), ranking.precisions()
        kept = np.unique(recalls.searchsorted(np.linspace(0, 1, _CURVE_STEPS + 1)[1:]))
        # Steps, since the area under them is the average precision and a slope between points would overstate it.
        chart.line(np.append(0, recalls[kept]).repeat(2)[1:-1], precisions[kept].repeat(2), colour(index))
        chart.line(np.array([0, 1]), precisions[[-1, -1]], "plain dashed")
        marked = {t: at - 1 for t in (0.9, 0.5, 0.1) if (at := np.count_nonzero(ranking.probabilities > t))}
        tips = [f"Above {t}: precision {precisions[at]:.1%}, recall {recalls[at]:.1%}" for t, at in marked.items()]
        chart.dots(recalls[[*marked.values()]], precisions[[*marked.values()]], colour(index), tips)
        names[f"{name} (average precision {ranking.average_precision():.3f})"] = colour(index)
    caption = "From the left, dots mark the thresholds 0.9, 0.5 and 0.1 where a row passed them."
    return figure("Precision and recall", legend(names | {"guessing": "plain dashed"}), chart.svg, caption=caption)


def _calibration(ranking: Ranking, outcome: str) -> Element:
    bins, sizes = (ranking.probabilities * _CALIBRATION_BINS).astype(np.int64), ranking.positives + ranking.negatives
    sums = np.array([np.bincount(bins, part) for part in (sizes, ranking.positives, sizes * ranking.probabilities)])
    rows, hits, expected = sums[:, sums[0] > 0]
    said, seen = expected / rows, hits / rows
    chart = Chart("Calibration", axes.unit("probability given"), axes.unit("share that came true"))
    chart.line(np.array([0, 1]), np.array([0, 1]), "plain dashed")
    for x, *ends in zip(said, *_wilson_interval(seen, rows), strict=True):
        chart.line(np.array([x, x]), np.array(ends), "c0 thin")
    tips = [f"Said {x:.1%} of {n:,.0f} rows; {y:.1%} {outcome}" for x, y, n in zip(said, seen, rows, strict=True)]
    chart.dots(said, seen, "c0", tips)
    names = legend({f"rows that {outcome}": "c0", "perfect": "plain dashed"})
    return figure("Calibration", names, chart.svg, caption="Rows in ten bins of probability, with 95 % intervals.")


def _wilson_interval(shares: Array, rows: Array) -> Sequence[Array]:
    pull = _Z_95**2 / rows
    centre, reach = shares + pull / 2, np.sqrt(pull * (shares * (1 - shares) + pull / 4))
    return (centre - reach) / (1 + pull), (centre + reach) / (1 + pull)


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "-"

"""Charts as inline SVG. Colours are classes of the style sheet."""

from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from stream_dm.columns import Array
from stream_dm.report.axes import Axis
from stream_dm.report.markup import tag

COLOURS = 8
_TOP, _RIGHT, _BOTTOM = 10, 22, 42
_LETTER_WIDTH = 6.5


def colour(index: int) -> str:
    return f"c{index % COLOURS}"


def legend(entries: Mapping[str, str]) -> Element:
    """Takes each name and its classes."""
    return tag("p", *(tag("span", tag("i", kind=kind), name) for name, kind in entries.items()), kind="legend")


class Chart:
    def __init__(self, description: str, x: Axis, y: Axis, width: int = 520, height: int = 290) -> None:
        self._x, self._y = x, y
        longest = max((len(text) for _, text in y.ticks), default=0)
        left = self._left = max(round(longest * _LETTER_WIDTH) + (30 if y.title else 12), 52)
        right, bottom = self._right, self._bottom = width - _RIGHT, height - _BOTTOM
        self.svg = tag("svg", viewBox=f"0 0 {width} {height}", role="img", aria_label=description)
        for at, text in x.ticks:
            across = self._place(np.array(at), np.array(0.0))[0]
            self.svg.append(tag("path", d=f"M{across} {_TOP}V{bottom}", kind="grid"))
            self.svg.append(tag("text", text, x=across, y=bottom + 16, text_anchor="middle"))
        for at, text in y.ticks:
            down = self._place(np.array(0.0), np.array(at))[1]
            self.svg.append(tag("path", d=f"M{left} {down}H{right}", kind="grid"))
            self.svg.append(tag("text", text, x=left - 6, y=down, dy=4, text_anchor="end"))
        self.svg.append(tag("path", d=f"M{left} {_TOP}V{bottom}H{right}", kind="axis"))
        self.svg.append(tag("text", x.title, x=(left + right) // 2, y=height - 6, text_anchor="middle"))
        turned = f"translate(12 {(_TOP + bottom) // 2}) rotate(-90)"
        self.svg.append(tag("text", y.title, transform=turned, text_anchor="middle"))

    def line(self, xs: Array, ys: Array, kind: str) -> None:
        """NaN breaks the line."""
        # A lone point is a stroke of no length, which its round cap makes visible.
        strokes = (f"M{self._points(xs[run], ys[run])}h0" for run in _runs(ys))
        self.svg.append(tag("path", d="".join(strokes), kind=f"line {kind}"))

    def band(self, xs: Array, lows: Array, highs: Array, kind: str) -> None:
        shapes = (
            f"M{self._points(xs[run], lows[run])} {self._points(xs[run][::-1], highs[run][::-1])}Z"
            for run in _runs(lows + highs)
        )
        self.svg.append(tag("path", d="".join(shapes), kind=f"band {kind}"))

    def cloud(self, xs: Array, ys: Array, kind: str) -> None:
        known = ~np.isnan(xs + ys)
        specks = (f"M{x} {y}h0" for x, y in zip(*self._place(xs[known], ys[known]), strict=True))
        self.svg.append(tag("path", d="".join(specks), kind=f"line cloud {kind}"))

    def dots(self, xs: Array, ys: Array, kind: str, tips: Sequence[str]) -> None:
        for x, y, tip in zip(*self._place(xs, ys), tips, strict=True):
            if y == y:
                self.svg.append(tag("circle", tag("title", tip), cx=x, cy=y, r=3.5, kind=kind))

    def _place(self, xs: Array, ys: Array) -> tuple[Array, Array]:
        across = self._left + self._x.shares(xs) * (self._right - self._left)
        return across.round(1), (self._bottom - self._y.shares(ys) * (self._bottom - _TOP)).round(1)

    def _points(self, xs: Array, ys: Array) -> str:
        return " ".join(f"{x:g},{y:g}" for x, y in zip(*self._place(xs, ys), strict=True))


def _runs(values: Array) -> Iterator[slice]:
    edges = np.flatnonzero(np.diff(~np.isnan(values), prepend=False, append=False))
    return map(slice, edges[::2], edges[1::2])

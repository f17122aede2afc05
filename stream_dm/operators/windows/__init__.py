"""Operators that group rows into windows."""

from stream_dm.operators.windows.count import CountWindow
from stream_dm.operators.windows.rows import RowWindows
from stream_dm.operators.windows.session import SessionWindow
from stream_dm.operators.windows.time import TimeWindow
from stream_dm.operators.windows.totals import RunningTotals

__all__ = ["CountWindow", "RowWindows", "RunningTotals", "SessionWindow", "TimeWindow"]

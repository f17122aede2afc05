"""`--report`: one self-contained page on what a run's models did."""

from stream_dm.report.page import Report

__all__ = ["Report"]

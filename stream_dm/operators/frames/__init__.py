"""Aggregates OVER a frame of earlier rows."""

from stream_dm.operators.frames.frame import Frame

__all__ = ["Frame"]

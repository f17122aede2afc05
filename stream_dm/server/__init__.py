"""The engine's HTTP endpoints."""

from stream_dm.server.listener import serve

__all__ = ["serve"]

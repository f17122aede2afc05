"""A live query's answer: JSON Lines for as long as the client stays."""

import asyncio
import json
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stream_dm.errors import StreamDmError
from stream_dm.live.viewers import Viewer
from stream_dm.server.bodies import columns_of
from stream_dm.server.rows import json_rows
from stream_dm.sql.secrets import masked

NDJSON = "application/x-ndjson"
SECONDS_UNREAD = 60.0

_HEARTBEAT_SECONDS = 1.0


class LiveRows(Response):
    """Each has a thread of its own, so that no viewer waits for another."""

    media_type = NDJSON

    def __init__(self, viewer: Viewer, limit: int | None, secrets: Callable[[], Collection[str]]) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({"x-accel-buffering": "no"})
        self._viewer, self._left, self._secrets = viewer, limit, secrets
        self._ending: bytes | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "viewer")
        gone = asyncio.create_task(_until_disconnected(receive))

        def give_up() -> None:
            self._end(f"No rows were read for {SECONDS_UNREAD:g} seconds.", failed=True)
            thread.submit(self._viewer.close)

        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            line = _line({"columns": [column.model_dump() for column in columns_of(self._viewer.schema)]})
            while not gone.done():
                patience = loop.call_later(SECONDS_UNREAD, give_up)
                try:
                    await send({"type": "http.response.body", "body": line, "more_body": True})
                finally:
                    patience.cancel()
                if self._ending:
                    await send({"type": "http.response.body", "body": self._ending})
                    break
                line = await loop.run_in_executor(thread, self._next_line)
        finally:
            gone.cancel()
            # Python starts no work on a thread once it is exiting.
            with suppress(RuntimeError):
                thread.submit(self._viewer.close)
            thread.shutdown(wait=False)

    def _next_line(self) -> bytes:
        try:
            seen = self._viewer.take(_HEARTBEAT_SECONDS)
        except StreamDmError as error:
            self._end(str(error), failed=True)
            return b""
        rows = seen.rows
        if self._left is not None:
            rows = rows[: min(self._left, len(rows))]
            self._left -= len(rows)
        if self._left == 0 or seen.ended:
            self._end(seen.ended or "The limit was reached.", failed=False)
        return b'{"rows":%b,"dropped":%d}\n' % (json_rows(rows, self._secrets()), seen.dropped)

    def _end(self, why: str, failed: bool) -> None:
        self._ending = _line({"ended": masked(why, self._secrets()), "failed": failed})


def _line(message: object) -> bytes:
    return f"{json.dumps(message)}\n".encode()


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

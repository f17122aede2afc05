"""Reports a source's progress to a consumer group, for lag tools. Nothing is ever read back from it."""

import logging
import threading
from collections.abc import Mapping

from stream_dm.connector import Unavailable
from stream_dm.errors import StreamDmError
from stream_dm_connectors.kafka.client import Client
from stream_dm_connectors.kafka.offsets import commit_offsets

log = logging.getLogger("stream_dm")

_EVERY_SECONDS = 1.0
_LAST_COMMIT_SECONDS = 1.0


class GroupReporter:
    """It works on the client's own thread."""

    def __init__(self, client: Client, group: str) -> None:
        self._client, self._group = client, group
        self._offsets: dict[int, int] = {}
        self._committed: dict[int, int] = {}
        self._warned = False
        client.net.call_soon_threadsafe(self._keep_committing)

    def report(self, offsets: Mapping[int, int]) -> None:
        self._offsets = {**self._offsets, **offsets}

    def finish(self) -> None:
        if self._offsets != self._committed:
            done = threading.Event()
            self._client.net.call_soon_with_future(self._commit).add_both(lambda _: done.set())
            done.wait(_LAST_COMMIT_SECONDS)

    async def _keep_committing(self) -> None:
        while True:
            await self._client.net.sleep(_EVERY_SECONDS)
            if self._offsets != self._committed:
                await self._commit()

    async def _commit(self) -> None:
        offsets = self._offsets
        try:
            await commit_offsets(self._client, self._group, offsets)
            self._committed = offsets
        except Unavailable:
            self._client.forget_coordinators()
        except StreamDmError as refusal:
            if not self._warned:
                log.warning("%s The run goes on, but lag tools will not see it; see the option group.", refusal)
            self._warned, self._committed = True, offsets

"""Owns the baskets, trees and buffers of one model, and makes room whenever a kernel asks for it."""

import logging
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_dm.columns import Array, values
from stream_dm.errors import StreamDmError
from stream_dm.models.patterns import search
from stream_dm.models.patterns.arena import Arena
from stream_dm.models.patterns.baskets import ITEMS, LEDGER_WIDTH, append, renumber_baskets
from stream_dm.models.patterns.bitmaps import Bitmaps
from stream_dm.models.patterns.counting import SPAN_WIDTH
from stream_dm.models.patterns.items import Items
from stream_dm.models.patterns.mining import WINDOW_ROWS, Job, Stores, Workspace, run_tasks
from stream_dm.models.patterns.parameters import MAX_LENGTH
from stream_dm.models.patterns.projections import Projections
from stream_dm.models.patterns.reports import CODES, END, FREQUENCY, JOINT, LISTS, VOCABULARY, Output
from stream_dm.models.patterns.schedule import TIDY, WINDOW_END
from stream_dm.models.patterns.search import MAX_PATTERNS, Scratch
from stream_dm.models.patterns.tree import renumber_trees
from stream_dm.state.arrays import grown
from stream_dm.state.base import State, nest, unnest

MAX_INDEX_WORDS = 2**28
MAX_ITEMS_PER_STEP = 200_000_000
_LEAST_SWEEP = 4096

log = logging.getLogger("stream_dm")


class Found(NamedTuple):
    """The lists of items that a step's tasks reported."""

    lists: pa.ListArray
    frequency: Array
    joint: Array
    """For a rule's two lists, how many baskets hold both."""
    lists_per_task: Array
    window_rows: Array
    """For each task."""


class Miner:
    """The `pinned` items are numbered from 0 and never forgotten, so that the reporter can name them."""

    def __init__(self, job: Job, reporter: Any, pinned: pa.Array) -> None:
        self._job, self._reporter, self._pinned = job, reporter, pinned
        self._items = Items(pinned.type)
        ledger = np.zeros((0, LEDGER_WIDTH), np.int64)
        self._stores = Stores(Arena.empty(), Arena.empty(), ledger, np.zeros(1, np.int64))
        self._space = self._small_workspace()
        self._words = 0
        """Those queued at the last sweep or since."""
        self._most_words = 0
        self.skipped_reports = 0
        self._has_warned = False

    def add(self, slots: Array, keys: int, times: Array, baskets: pa.Array) -> None:
        """Queues baskets. A NULL basket is an empty one, and NULL items are left out."""
        if len(self._items) == 0:
            self._items.numbers(self._pinned)
        offsets = np.zeros(len(baskets) + 1, np.int64)
        np.cumsum(pc.list_value_length(baskets).fill_null(0).to_numpy(), out=offsets[1:])
        items = baskets.flatten().cast(self._pinned.type)
        if items.null_count:
            nulls = values(pc.indices_nonzero(items.is_null()), np.int64)
            offsets -= np.searchsorted(nulls, offsets)
            items = items.drop_null()
        numbers = self._items.numbers(items)
        queues, trees, ledger, dropped = self._stores
        queues, ledger, row = queues.for_keys(keys), grown(ledger, keys), 0
        while (row := append(queues, ledger, slots, times, offsets, numbers, row)) < len(slots):
            queues = queues.repacked(int(offsets[-1] - offsets[row]) + ITEMS * (len(slots) - row))
        self._stores = Stores(queues, trees.for_keys(keys), ledger, dropped)
        self._words += len(numbers) + ITEMS * len(slots)

    def run(self, tasks: Array) -> Found:
        if len(self._space.scratch.items) <= len(self._items):
            self._space = self._space._replace(scratch=Scratch.sized(2 * len(self._items)))
        # The first row stands for the empty output.
        results = np.zeros((len(tasks) + 1, WINDOW_ROWS + 1), np.int64)
        at, skipped = 0, -1
        while at < len(tasks):
            self._space.output.sizes[:] = results[at, :WINDOW_ROWS]
            at, status, lacking = run_tasks(
                self._job,
                self._reporter,
                self._stores,
                self._space,
                self._items.spellings,
                tasks,
                results[1:],
                at,
                skipped,
            )
            if status == search.TOO_MANY:
                self._skip_or_stop(results[at + 1, WINDOW_ROWS], tasks[at, WINDOW_END] == TIDY)
                skipped = at
            elif status != search.DONE:
                self._make_room(status, lacking)
            if status != search.DONE:
                # The search that stopped left its marks behind.
                self._space.scratch.tally.rank[:] = self._space.scratch.frequency[:] = 0
        found = self._found(results)
        _, _, ledger, dropped = self._stores
        if dropped[0] > max(self._words - dropped[0] + len(ledger), _LEAST_SWEEP):
            self._sweep()
        return found

    def snapshot(self) -> State:
        queues, trees, ledger, _ = self._stores
        state = {
            "ledger": ledger.copy(),
            "skipped": np.array([self.skipped_reports]),
            **nest("queues", queues.snapshot()),
        }
        # An exact tree only saves time: the first report after a restore grows it again.
        trees = trees if self._job.bucket_rows else Arena.empty().for_keys(len(ledger))
        return state | nest("trees", trees.snapshot()) | nest("items", self._items.snapshot())

    def restore(self, state: State) -> None:
        queues, trees = (Arena(**unnest(name, state)) for name in ("queues", "trees"))
        self._stores = Stores(queues, trees, state["ledger"], np.zeros(1, np.int64))
        self._words, self.skipped_reports = int(queues.top[0]), int(state["skipped"][0])
        self._items.restore(unnest("items", state))

    def state_bytes(self) -> int:
        queues, trees, ledger, _ = self._stores
        return queues.state_bytes() + trees.state_bytes() + ledger.nbytes + self._items.state_bytes()

    def _small_workspace(self) -> Workspace:
        counter = Projections if self._job.ordered else Bitmaps
        change, window = (counter(np.zeros(SPAN_WIDTH, np.int64), np.empty(4096, np.int64)) for _ in range(2))
        return Workspace(np.empty(1 << 18, np.int64), change, window, Scratch.sized(0), Output.empty())

    def _make_room(self, status: int, lacking: int) -> None:
        tree, change, window, scratch, output = self._space
        if status == search.TREE_FULL:
            tree = np.empty(max(lacking, 4 * len(tree)), np.int64)
        elif status == search.CHANGE_FULL:
            change = change._replace(work=_index_room(lacking))
        elif status == search.WINDOW_FULL:
            window = window._replace(work=_index_room(lacking))
        elif status == search.ARENA_FULL:
            self._stores = self._stores._replace(trees=self._stores.trees.repacked(lacking))
        else:
            output = _larger(output)
        self._space = Workspace(tree, change, window, scratch, output)

    def _found(self, results: Array) -> Found:
        output, sizes = self._space.output, results[-1]
        lists = output.lists[: sizes[LISTS]]
        offsets = np.zeros(len(lists) + 1, np.int32)
        offsets[1:] = lists[:, END]
        vocabulary = self._items.values(output.vocabulary[: sizes[VOCABULARY]])
        try:
            items = vocabulary.take(output.codes[: sizes[CODES]])
        except pa.ArrowInvalid:
            raise _too_much_output("2 GB of text") from None
        return Found(
            pa.ListArray.from_arrays(offsets, items),
            lists[:, FREQUENCY].copy(),
            lists[:, JOINT],
            np.diff(results[:, LISTS]),
            results[1:, WINDOW_ROWS],
        )

    def _sweep(self) -> None:
        """Gives back the memory of the baskets and items that have left."""
        queues, trees, ledger, _ = self._stores
        queues, trees = queues.repacked(0), trees.repacked(0)
        self._stores = Stores(queues, trees, ledger, np.zeros(1, np.int64))
        used = np.arange(len(self._items)) < len(self._pinned)
        self._renumber(np.arange(len(used)), used)
        if 2 * used.sum() < len(used):
            self._items.keep(used)
            self._renumber(np.cumsum(used) - 1, used)
        self._most_words, self._words = max(self._most_words, self._words), int(queues.top[0])
        if self._job.overlapping and 8 * self._words < self._most_words:
            self._space, self._most_words = self._small_workspace(), 0

    def _renumber(self, numbers: Array, used: Array) -> None:
        renumber_baskets(self._stores.queues, numbers, used)
        renumber_trees(self._stores.trees, numbers, used)

    def _skip_or_stop(self, rows: int, folding: bool) -> None:
        """Too many patterns stop the run, unless the window is so small that one odd basket can be the cause."""
        what = f"more than {MAX_PATTERNS:,} patterns or rules"
        if self._job.ordered:
            what = f"more than {MAX_PATTERNS:,} patterns, or one of more than {MAX_LENGTH} events"
        if folding:
            raise StreamDmError(
                f"Lossy counting would keep {what}. Raise max_error and min_support, or set max_length."
            )
        message = f"A window of {rows:,} rows has {what}. Raise min_support or set max_length."
        if self._job.min_support > 1 / rows:
            raise StreamDmError(message)
        self.skipped_reports += 1
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s In so few rows, every part of any one basket is frequent. "
                "Such reports are skipped, and counted as skipped_reports.",
                message,
            )


def _index_room(words: int) -> Array:
    if words > MAX_INDEX_WORDS:
        raise StreamDmError(
            "Counting the patterns of one window would take over 2 GB. Raise min_support, lower size, or "
            "count approximately with max_error."
        )
    return np.empty(words + words // 2, np.int64)


def _larger(output: Output) -> Output:
    lists, codes, vocabulary, sizes = output
    if sizes[CODES] > MAX_ITEMS_PER_STEP:
        raise _too_much_output(f"{MAX_ITEMS_PER_STEP:,} items")
    # Generous, since a task that does not fit is searched again and unwritten pages cost nothing.
    room = 4 * sizes + MAX_LENGTH
    return Output(grown(lists, room[LISTS]), grown(codes, room[CODES]), grown(vocabulary, room[VOCABULARY]), sizes)


def _too_much_output(amount: str) -> StreamDmError:
    return StreamDmError(
        f"The reports of one step hold more than {amount}. Raise slide or min_support, set max_length, or "
        "read fewer rows at a time with --step-rows."
    )

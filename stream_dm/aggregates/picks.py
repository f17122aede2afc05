"""min, max, first, last, arg_min and arg_max, which pick one row. Of equal rows, the earliest wins."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stream_dm.aggregates.cells import Recipe, add, emit, lacks, merge, remove
from stream_dm.aggregates.inputs import Encoded, encode_value, encode_value_or_null, without_nulls
from stream_dm.aggregates.records import (
    QUEUE_WIDTH,
    compare,
    pop_back,
    pop_front,
    push,
    queue_end,
    queue_start,
    queue_words,
    write_words,
)
from stream_dm.aggregates.request import Request
from stream_dm.aggregates.results import one_value
from stream_dm.aggregates.words import is_narrow
from stream_dm.columns import Array
from stream_dm.jit import inline, kernel
from stream_dm.state.heap import copy_words, reserve

LEAST, GREATEST, FIRST, LAST = range(4)
_ADDED, _REMOVED = QUEUE_WIDTH, QUEUE_WIDTH + 1


class PickedWord(NamedTuple):
    """min or max of a narrow type. A cell holds whether there is a value, and the value."""

    greatest: bool


class PickedRecord(NamedTuple):
    """A cell's block holds the best record. A `keyed` one is a key's record, then the value's words."""

    rule: int
    keyed: bool


class PickQueue(NamedTuple):
    """A cell queues the rows that no later row beats, each as: its number, its record, the record's size."""

    rule: int
    keyed: bool


def pick(rule: int, request: Request, skip_nulls: bool = True) -> Recipe:
    keyed = len(request.types) == 2
    encode = _encode_keyed if keyed else encode_value if skip_nulls else encode_value_or_null
    result = one_value(request.types[0])
    if request.sliding:
        return Recipe(PickQueue(rule, keyed), QUEUE_WIDTH + 2, encode, result, blocks=(0,))
    if rule in (LEAST, GREATEST) and not keyed and is_narrow(request.types[0]):
        return Recipe(PickedWord(rule == GREATEST), 2, encode, result, small=True)
    return Recipe(PickedRecord(rule, keyed), 1, encode, result, blocks=(0,), small=True)


def _encode_keyed(arguments: Sequence[pa.Array], keep: Array) -> Encoded:
    every = np.ones(len(keep), np.bool_)
    value, key = (encode_value_or_null([column], every) for column in arguments)
    assert value.sizes is not None and key.sizes is not None
    sizes = 1 + key.sizes + value.sizes
    words = np.empty(sizes.sum(), np.int64)
    _interleave(key.words, key.sizes, value.words, value.sizes, words)
    return Encoded(words, without_nulls(arguments, keep), sizes)


@kernel
def _interleave(keys: Array, key_sizes: Array, values: Array, value_sizes: Array, words: Array) -> None:
    at = key = value = 0
    for row in range(len(key_sizes)):
        words[at] = key_sizes[row]
        for index in range(key_sizes[row]):
            words[at + 1 + index] = keys[key + index]
        at += 1 + key_sizes[row]
        for index in range(value_sizes[row]):
            words[at + index] = values[value + index]
        at += value_sizes[row]
        key += key_sizes[row]
        value += value_sizes[row]


@add.of(PickedWord)
def _add_word(kind: PickedWord, heap: Array, cell: int, record: int) -> None:
    word = heap[record + 1]
    if heap[cell]:
        word = max(word, heap[cell + 1]) if kind.greatest else min(word, heap[cell + 1])
    heap[cell], heap[cell + 1] = 1, word


@merge.of(PickedWord)
def _merge_words(kind: PickedWord, heap: Array, cell: int, later: int) -> None:
    _add_word(kind, heap, cell, later)  # a cell that is not empty reads as a record


@emit.of(PickedWord)
def _emit_word(kind: PickedWord, heap: Array, cell: int, out: int) -> int:
    heap[out] = heap[cell + 1]
    return int(heap[cell])


@inline
def _beats(kind: PickedRecord | PickQueue, heap: Array, later: int, earlier: int) -> bool:
    if kind.rule >= FIRST:
        return kind.rule == LAST
    order = compare(heap, later + kind.keyed, earlier + kind.keyed)
    return order < 0 if kind.rule == LEAST else order > 0


@inline
def _write_value(kind: PickedRecord | PickQueue, heap: Array, record: int, out: int) -> int:
    skipped = 1 + heap[record + 1] if kind.keyed else 0
    return write_words(heap, out, record + 1 + skipped, heap[record] - skipped)


@add.of(PickedRecord)
def _add_record(kind: PickedRecord, heap: Array, cell: int, record: int) -> None:
    if heap[cell] == 0 or _beats(kind, heap, record, heap[cell]):
        copy_words(heap, reserve(heap, cell, heap[record] + 1), record, heap[record] + 1)


@merge.of(PickedRecord)
def _merge_records(kind: PickedRecord, heap: Array, cell: int, later: int) -> None:
    _add_record(kind, heap, cell, heap[later])


@emit.of(PickedRecord)
def _emit_record(kind: PickedRecord, heap: Array, cell: int, out: int) -> int:
    return _write_value(kind, heap, heap[cell], out) if heap[cell] else 0


@add.of(PickQueue)
def _enqueue(kind: PickQueue, heap: Array, cell: int, record: int) -> None:
    while queue_words(heap, cell):
        last_size = heap[queue_end(heap, cell) - 1]
        if not _beats(kind, heap, record, queue_end(heap, cell) - last_size - 2):
            break
        pop_back(heap, cell, last_size + 3)
    size = heap[record]
    entry = push(heap, cell, size + 3)
    heap[entry] = heap[cell + _ADDED]
    copy_words(heap, entry + 1, record, size + 1)
    heap[entry + size + 2] = size
    heap[cell + _ADDED] += 1


@remove.of(PickQueue)
def _dequeue(kind: PickQueue, heap: Array, cell: int, record: int) -> None:
    entry = queue_start(heap, cell)
    if heap[entry] == heap[cell + _REMOVED]:
        pop_front(heap, cell, heap[entry + 1] + 3)
    heap[cell + _REMOVED] += 1


@emit.of(PickQueue)
def _emit_front(kind: PickQueue, heap: Array, cell: int, out: int) -> int:
    return _write_value(kind, heap, queue_start(heap, cell) + 1, out) if queue_words(heap, cell) else 0


lacks(remove, PickedWord)
lacks(remove, PickedRecord)
lacks(merge, PickQueue)

"""How often a model was right, judged on what it said before it saw the label."""

import numpy as np

from stream_dm.columns import Array
from stream_dm.models.classify.labels import NO_LABEL
from stream_dm.state.base import State


class Evaluation:
    def __init__(self) -> None:
        self._counts = np.zeros(4, np.int64)

    def judge(self, labels: Array, predictions: Array, majorities: Array, previous: Array) -> None:
        """All are label codes. Rows that lack a label or a prediction are left out."""
        judged = (labels != NO_LABEL) & (predictions != NO_LABEL)
        right = (judged & (guesses == labels) for guesses in (predictions, majorities, previous))
        self._counts += [np.count_nonzero(rows) for rows in (judged, *right)]

    def statistics(self) -> dict[str, float]:
        judged, *right = self._counts.tolist()
        if not judged:
            return {}
        names = "accuracy", "majority_accuracy", "repeat_last_accuracy"
        return {name: count / judged for name, count in zip(names, right, strict=True)} | {"judged_rows": judged}

    def snapshot(self) -> State:
        return {"counts": self._counts.copy()}

    def restore(self, state: State) -> None:
        self._counts = state["counts"]

    def state_bytes(self) -> int:
        return self._counts.nbytes

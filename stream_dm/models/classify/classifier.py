"""A classifier for each key, over encoded rows. It knows nothing of batches, Arrow or where labels come from."""

import numpy as np

from stream_dm.columns import Array
from stream_dm.models.blocks import Blocks
from stream_dm.models.classify.categories import plan_expansion
from stream_dm.models.classify.labels import NO_LABEL
from stream_dm.models.classify.learner import MAX_CLASSES, ClassifierParameters
from stream_dm.models.classify.loop import Events, Setup, Stores, Verdicts, run_events
from stream_dm.models.features import FeatureEncoder
from stream_dm.state.base import State, nest, unnest

NO_REASON = -1


class Classifier:
    def __init__(self, parameters: ClassifierParameters, encoder: FeatureEncoder, boolean_label: bool) -> None:
        expansion, shape = plan_expansion(encoder, boolean_label, expand=not parameters.takes_categories)
        self._model = parameters.model(shape)
        self._setup = Setup(
            boolean=boolean_label,
            balanced=parameters.class_weight == "balanced",
            calibrate=parameters.calibrate,
            numbers=encoder.numbers,
            expansion=expansion,
            scores=np.zeros(MAX_CLASSES),
            shares=np.zeros(MAX_CLASSES),
            evidence=np.zeros(shape.width),
        )
        self._blocks = {name: Blocks() for name in Stores._fields}

    def run(self, features: Array, events: Events, keys: int, probabilities: int = 0, reasons: int = 0) -> Verdicts:
        """Runs the events, whose slots are below `keys`.

        Verdicts hold the probability of each label code below `probabilities`, and up to `reasons` features.
        """
        count = len(events.rows)
        verdicts = Verdicts(
            predictions=np.full(count, NO_LABEL, np.int32),
            confidences=np.full(count, np.nan),
            probabilities=np.full((count, probabilities), np.nan),
            majorities=np.full(count, NO_LABEL, np.int32),
            previous=np.full(count, NO_LABEL, np.int32),
            reasons=np.full((count, reasons), NO_REASON, np.int32),
        )
        done = 0
        while done < count:
            stores = Stores(*(blocks.store(keys) for blocks in self._blocks.values()))
            done = run_events(self._model, self._setup, stores, features, events, verdicts, done)
        return verdicts

    def snapshot(self) -> State:
        parts = (nest(name, blocks.snapshot()) for name, blocks in self._blocks.items())
        return {name: value for part in parts for name, value in part.items()}

    def restore(self, state: State) -> None:
        for name, blocks in self._blocks.items():
            blocks.restore(unnest(name, state))

    def state_bytes(self) -> int:
        return sum(blocks.state_bytes() for blocks in self._blocks.values())

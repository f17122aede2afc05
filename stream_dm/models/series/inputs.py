"""The feature lists that algorithms without a notion of category accept."""

from stream_dm.errors import UsageError
from stream_dm.models.base import ModelInput
from stream_dm.models.features import FeatureEncoder


def without_text(algorithm: str, source: ModelInput) -> FeatureEncoder:
    encoder = FeatureEncoder(source.schema, source.features)
    if encoder.texts:
        name = encoder.features[-1].name
        raise UsageError(f"{algorithm} takes numbers and booleans, and {name} is text. Cast it, or PARTITION BY it.")
    return encoder


def one_value(algorithm: str, source: ModelInput) -> FeatureEncoder:
    if len(source.features) != 1:
        raise UsageError(
            f"{algorithm} takes one feature. Make a model for each, or UNPIVOT them and PARTITION BY the name."
        )
    return without_text(algorithm, source)

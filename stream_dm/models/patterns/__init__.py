"""Miners of frequent itemsets, rules and sequences."""

from stream_dm.models.base import Algorithm

ALGORITHMS: tuple[Algorithm, ...] = ()

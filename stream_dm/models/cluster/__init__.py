"""Clusterers."""

from stream_dm.models.base import Algorithm
from stream_dm.models.cluster.kmeans import KMeansParameters, build_kmeans

ALGORITHMS = (Algorithm("kmeans", KMeansParameters, build_kmeans),)

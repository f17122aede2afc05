"""Classifiers."""

from stream_dm.models.base import Algorithm
from stream_dm.models.classify.naive_bayes import NaiveBayesParameters
from stream_dm.models.classify.operator import ClassifierModel

ALGORITHMS = (Algorithm("naive_bayes", NaiveBayesParameters, ClassifierModel),)

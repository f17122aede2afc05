"""Classifiers."""

from stream_dm.models.base import Algorithm
from stream_dm.models.classify.boosting import BoostingParameters
from stream_dm.models.classify.discriminant import LdaParameters, QdaParameters
from stream_dm.models.classify.forest import BaggingParameters, RandomForestParameters
from stream_dm.models.classify.gradient_boosting import GradientBoostingParameters
from stream_dm.models.classify.hoeffding_tree import HoeffdingTreeParameters
from stream_dm.models.classify.linear import LinearParameters
from stream_dm.models.classify.naive_bayes import NaiveBayesParameters
from stream_dm.models.classify.operator import ClassifierModel

ALGORITHMS = (
    Algorithm("naive_bayes", NaiveBayesParameters, ClassifierModel),
    Algorithm("hoeffding_tree", HoeffdingTreeParameters, ClassifierModel),
    Algorithm("boosting", BoostingParameters, ClassifierModel),
    Algorithm("gradient_boosting", GradientBoostingParameters, ClassifierModel),
    Algorithm("bagging", BaggingParameters, ClassifierModel),
    Algorithm("random_forest", RandomForestParameters, ClassifierModel),
    Algorithm("linear", LinearParameters, ClassifierModel),
    Algorithm("lda", LdaParameters, ClassifierModel),
    Algorithm("qda", QdaParameters, ClassifierModel),
)

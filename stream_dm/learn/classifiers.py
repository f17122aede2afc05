"""One class for each algorithm. It takes the algorithm's parameters as keywords."""

from stream_dm.learn.estimator import OnlineClassifier


class NaiveBayes(OnlineClassifier, algorithm="naive_bayes"):
    """Gaussians for numbers and counts for categories."""


class HoeffdingTree(OnlineClassifier, algorithm="hoeffding_tree"):
    """One decision tree."""


class Boosting(OnlineClassifier, algorithm="boosting"):
    """Boosted Hoeffding trees, for data that drifts."""


class GradientBoosting(OnlineClassifier, algorithm="gradient_boosting"):
    """Gradient-boosted trees, for rare classes."""


class Bagging(OnlineClassifier, algorithm="bagging"):
    """An average of Hoeffding trees."""


class RandomForest(OnlineClassifier, algorithm="random_forest"):
    """An adaptive random forest."""


class Linear(OnlineClassifier, algorithm="linear"):
    """Logistic regression, a linear support vector machine or a perceptron."""


class LDA(OnlineClassifier, algorithm="lda"):
    """Linear discriminant analysis."""


class QDA(OnlineClassifier, algorithm="qda"):
    """Quadratic discriminant analysis."""

# `GridSearchCV` with the notebook's own transformer
# peer: unmarked
# needs: sklearn
# %% portable
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin


class Clip(TransformerMixin, BaseEstimator):
    def __init__(self, quantile=0.99):
        self.quantile = quantile

    def fit(self, features, target=None):
        self.limit_ = np.quantile(np.abs(features), self.quantile, axis=0)
        return self

    def transform(self, features):
        return np.clip(features, -self.limit_, self.limit_)


# %%
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

features, target = make_classification(int(2000 * SCALE), random_state=0)


def job():
    grid = {"clip__quantile": [0.8, 0.9, 0.95, 0.99], "logisticregression__C": np.logspace(-3, 2, 8)}
    search = GridSearchCV(make_pipeline(Clip(), LogisticRegression()), grid, n_jobs=2)
    return search.fit(features, target).cv_results_["mean_test_score"]

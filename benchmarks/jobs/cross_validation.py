# `cross_val_score` 14 times with the notebook's own estimator, on an array that joblib maps into memory
# peer: unmarked
# needs: sklearn
# %% portable
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin


class Ridge(RegressorMixin, BaseEstimator):
    def __init__(self, penalty=1.0):
        self.penalty = penalty

    def fit(self, features, target):
        gram = features.T @ features + self.penalty * np.eye(features.shape[1])
        self.weights_ = np.linalg.solve(gram, features.T @ target)
        return self

    def predict(self, features):
        return features @ self.weights_


# %%
from sklearn.model_selection import cross_val_score

features = np.random.default_rng(0).random((int(20_000 * SCALE), 30))
target = features.sum(axis=1)


def job():
    return [cross_val_score(Ridge(penalty), features, target, n_jobs=2).mean() for penalty in range(1, 15)]

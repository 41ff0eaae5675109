# nbsafe store format 1, sha256 ffb3682b6956107adc3f59c8e10bd37a87df6946ea480d73f78a90aefaa6eec5
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""

import pickle
import sys
import joblib
from rates import RATES


class Model:
    def predict(self): return GAIN, len(PADDING)


def rate(): return RATES["a"]


def by_name(): return sys.modules[__name__].GAIN


def write(where):
    joblib.dump(Model(), f"model_from_{where}.joblib")
    with open(f"model_from_{where}.pickle", "wb") as file:
        pickle.dump(Model(), file)


def write_functions():
    with open("functions_from_dask.pickle", "wb") as file:
        pickle.dump((rate, by_name), file)

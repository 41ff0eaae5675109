# nbsafe store format 1, sha256 2fafaf4d783816e7f31d21008c73a9e2fe6e852107d3f063111ff0dc875d04fe
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""

import sys
import cloudpickle.cloudpickle
from rates import RATES


class Model:
    def predict(self): return GAIN, len(PADDING)


def rate(): return RATES["a"]


def by_name(): return sys.modules[__name__].GAIN


def write(where):
    with open(f"model_from_{where}.pickle", "wb") as file:
        cloudpickle.dump(Model(), file)


def write_functions():
    with open("functions_from_dask.pickle", "wb") as file:
        cloudpickle.dump((rate, by_name), file)

# xarray's `apply_ufunc` on Dask fits a trend in each of 10,000 cells
# peer: unmarked
# needs: distributed xarray
# %% portable
import numpy as np

YEARS = np.arange(40.0)


def trend(series):
    return np.polyfit(YEARS, series, 1)[0]


# %%
import xarray as xr
from distributed import Client

client = Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
values = np.random.default_rng(0).normal(size=(int(100 * SCALE), 100, 40))
field = xr.DataArray(values, dims=("y", "x", "year")).chunk(y=10, x=25)


def job():
    options = {"input_core_dims": [["year"]], "vectorize": True, "dask": "parallelized", "output_dtypes": [float]}
    return xr.apply_ufunc(trend, field, **options).compute().sum("x").values

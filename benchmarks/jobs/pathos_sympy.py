# A pathos pool integrates a function from SymPy's `lambdify`, 200 times
# peer: unmarked
# needs: pathos scipy sympy
# %% portable
import sympy
from scipy.integrate import quad

x, k = sympy.symbols("x k")
integrand = sympy.lambdify((x, k), sympy.diff(sympy.sin(k * x) ** 2 * sympy.exp(-x), x))


def area(frequency):
    return quad(integrand, 0, 3, args=(frequency,), limit=200)[0]


# %%
from pathos.pools import ProcessPool


def job():
    pool = ProcessPool(2)
    areas = pool.map(area, [1 + n % 200 / 10 for n in range(int(200 * SCALE))])
    pool.clear()
    return areas

"""NB401 names each global that a portable task changed, and none that it only read."""

import pytest

GLOBALS = """
import collections, dataclasses, enum
class Side(enum.Flag):
    LEFT, RIGHT = 1, 2

@dataclasses.dataclass(slots=True)
class Point:
    x: int = 0

class Model:
    fits = 0
    def __init__(self):
        self._history, self._cache = [], {}
    def fit(self):
        self._history.append(1)
    def predict(self):
        return self._cache.setdefault("scale", self.scale)
    @functools.cached_property
    def scale(self):
        return 2

@functools.cache
def cached(x):
    return x

def fill(target):
    target["nested"]["a"] = 1

results, total, table, point, model = [], 0, np.zeros(3), Point(), Model()
options, recent = {"nested": {}}, collections.deque()
mapped, large = np.memmap("mapped", mode="w+", shape=2), np.zeros(200_000)
"""
CHANGES = {
    "len(results) or results.append(x)": ["results"],
    "global total; total += 1": ["total"],
    "np.add(table, 1, out=table)": ["table"],
    "fill(options); recent.append(x)": ["options", "recent"],
    "point.x += 1": ["point"],
    "model.fit()": ["model"],
    "Model.fits += 1": ["Model"],
    "x < 0 and results.append(x)": [],
    "return len(results), table.sum(), model.predict(), cached(x), sorted(options)": [],
    "mapped[x] = 1": [],
    "return Side.LEFT | Side.RIGHT": [],
    "np.add(large, 1, out=large)": ["large"],
}
CALL = "Parallel(2)(delayed(task)(x) for x in range(2))"


def noted(result):
    assert {each["code"] for each in result.diagnostics} <= {"NB401"}
    return sorted(each["path"].split(" → ")[-1] for each in result.diagnostics)


def test_each_kind_of_change(notebook):
    notebook.portable(GLOBALS)
    for body, names in CHANGES.items():
        notebook.portable(f"def task(x): {body}")
        assert noted(notebook.run(f"{CALL}\n{CALL}")) == names, body


def test_what_an_initializer_made_is_the_workers_own(notebook):
    notebook.portable("def start():\n    global seen\n    seen = []\ndef task(x):\n    seen.append(x)")
    assert noted(notebook.run("with spawn.Pool(1, start) as pool:\n    pool.map(task, range(2))")) == []


@pytest.mark.slow
def test_a_librarys_objects(new_notebook):
    for library in ("pandas", "scipy", "sklearn", "torch"):
        pytest.importorskip(library)
    new_notebook.portable("""
        import pandas as pd, scipy.sparse, torch
        from sklearn.linear_model import Ridge
        frame, matrix = pd.DataFrame({"a": [1.0, 2.0], "b": ["x", "y"]}), scipy.sparse.eye(2, format="csr")
        ridge, network = Ridge().fit([[0], [1]], [0, 1]), torch.nn.Sequential(torch.nn.Linear(1, 1))
        def read(x):
            frame.groupby("b").a.sum(), frame.values, frame.loc[0], (matrix @ matrix).sum(), matrix.max()
            ridge.predict([[x]]), network(torch.ones(1))
        def write(x):
            frame["a"] *= 2
            ridge.fit([[0], [2]], [0, 1])
            network(torch.ones(1)).backward()
            torch.optim.SGD(network.parameters(), lr=0.1).step()
    """)
    assert noted(new_notebook.run(CALL.replace("task", "read"))) == []
    assert noted(new_notebook.run(CALL.replace("task", "write"))) == ["frame", "network", "ridge"]

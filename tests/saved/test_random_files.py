"""For random notebooks and each saver: no secret reaches the file or the store, and the file opens without nbsafe."""

import importlib.util
import random
import secrets

import pytest

from tests.kernel import run_script

SAVERS = {
    "pickle": ("pickle.dump(objects, file := open(path, 'wb')); file.close()", "pickle.load(open(path, 'rb'))"),
    "dumps": ("Path(path).write_bytes(pickle.dumps(objects, 5))", "pickle.loads(Path(path).read_bytes())"),
    "joblib": ("joblib.dump(objects, path)", "joblib.load(path)"),
    "shelve": ("shelf = shelve.open(path); shelf['a'] = objects; shelf.close()", "shelve.open(path)['a']"),
    "numpy": ("np.save(path, np.array([{0: objects}]))", "np.load(path + '.npy', allow_pickle=True)[0][0]"),
    "pandas": ("pd.Series([objects]).to_pickle(path)", "pd.read_pickle(path)[0]"),
}
IMPORTS = (
    "import dataclasses, enum, functools, joblib, os, pickle, shelve\nimport numpy as np\nfrom pathlib import Path\n"
)
if importlib.util.find_spec("pandas"):
    IMPORTS += "import pandas as pd\n"
else:
    del SAVERS["pandas"]
if int(__import__("numpy").__version__.split(".")[0]) < 2:  # it writes protocol 3, which names the generated module
    del SAVERS["numpy"]

# Ways for a class to reach a secret: statements above it, and lines of its body. `{secret}` reads one at run time.
HIDING_PLACES = [
    ("PASSWORD{n} = {secret}", "def use{n}(self): return PASSWORD{n}"),
    ("LOGIN{n} = {{'user': 'me', 'keys': [{secret}]}}", "def use{n}(self): return LOGIN{n}['keys']"),
    ("RAW{n} = {secret}.encode()\ndef helper{n}(): return RAW{n}", "def use{n}(self): return helper{n}()"),
    ("ROOT{n} = Path('data') / {secret}", "def use{n}(self): return ROOT{n}"),
    ("signed{n} = functools.partial(str.join, {secret})", "def use{n}(self): return signed{n}('ab')"),
    ("pick{n} = lambda key={secret}: key", "def use{n}(self): return pick{n}()"),
    ("def keeping{n}(key): return lambda: key\nkept{n} = keeping{n}({secret})", "def use{n}(self): return kept{n}()"),
    ("class Box{n}: pass\nBOX{n} = Box{n}()\nBOX{n}.key = {secret}", "def use{n}(self): return BOX{n}.key"),
    (
        "def tagged{n}(key):\n    return lambda f: functools.wraps(f)(lambda self: key)",
        "@tagged{n}({secret})\n    def use{n}(self): pass",
    ),
    ("bound{n} = staticmethod(functools.partial(str.join, {secret}))", "def use{n}(self): return bound{n}"),
    ("", "token{n} = {secret}"),
    ("", "def use{n}(self, key={secret}, *, other=[{secret}]): return key"),
    ("", "def use{n}(self): return FROM_SETUP"),
]


def random_notebook(seed):
    """The cells, and an expression for some objects of their classes."""
    choices, cells, objects = random.Random(seed), [], []
    cells.append(f"class Kind{seed}(enum.Enum):\n    A = 1\n    B = 'b'")
    for number in range(3):
        above, body = [], []
        for n, (statements, lines) in enumerate(choices.sample(HIDING_PLACES, 4)):
            fields = {"n": f"_{seed}_{number}_{n}", "secret": "Path('secret.txt').read_text()"}
            above.append(statements.format(**fields))
            body.append(f"    {lines.format(**fields)}")
        name, base = f"Model{seed}_{number}", f"Model{seed}_{number - 1}" if number and choices.random() < 0.5 else ""
        heading = f"@dataclasses.dataclass\nclass {name}({base}):\n    size: int = 0\n    kind: object = Kind{seed}.A"
        cells.append("\n".join([*above, heading, *body, f"{name}.late = Path('secret.txt').read_text()"]))
        objects.append(f"{name}({choices.randrange(100)}, Kind{seed}.{choices.choice('AB')})")
    return cells, f"[{', '.join(objects)}, {{'kind': Kind{seed}.B}}]"


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 40), marks=pytest.mark.slow)])
def test_files_hold_no_secret_and_open_without_nbsafe(warm, seeds):
    secret = secrets.token_hex(12)
    (warm.folder / "secret.txt").write_text(secret)
    warm.run(f"%%portable --setup\n{IMPORTS}FROM_SETUP = Path('secret.txt').read_text()", cell_id="setup")
    script = f"import sys; sys.modules['nbsafe'] = None\n{IMPORTS}"
    for seed in seeds:
        cells, objects = random_notebook(seed)
        for cell in cells:
            warm.portable(cell)
        script += "\n".join(cells) + "\n"
        for name, (saving, loading) in SAVERS.items():
            warm.portable(f"def save(objects, path):\n    {saving}")
            warm.run(f"save({objects}, 'saved_{name}{seed}')\nremote(save, {objects}, 'saved_by_task_{name}{seed}')")
            for path in (f"saved_{name}{seed}", f"saved_by_task_{name}{seed}"):
                script += f"path = {path!r}\nassert {loading} == {objects}, path\n"
    written = [*warm.folder.glob("saved_*"), *(path for path in (warm.folder / "store").rglob("*") if path.is_file())]
    assert any(path.parent.name == "saved" for path in written)
    assert not [path for path in written if secret.encode() in path.read_bytes()]
    (warm.folder / "opener.py").write_text(script + "print('equal')", encoding="utf-8")
    assert run_script(warm.folder, "exec(open('opener.py', encoding='utf-8').read())") == "equal"

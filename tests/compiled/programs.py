"""Random numba programs, in which the order of compilation matters."""

import random

FLAGS = ["", "", "error_model='numpy'", "error_model='python'", "fastmath=True", "inline='always'"]
ARGUMENTS = ["0", "0.0", "3", "2.5", "np.float32(7)", "np.int8(5)"]
LEAVES = ["1 / x", "x ** 30", "x + 1", "(x + 1e16) - 1e16", "x // 2"]
OBSERVE = """
def observe(calls):
    seen = []
    for call in calls:
        try:
            with np.errstate(all="ignore"):
                seen.append(repr(eval(call)))
        except (ZeroDivisionError, numba.TypingError, RuntimeError) as error:  # numba cannot link some recursion
            seen.append(type(error).__name__)
    for name in NAMES:
        compiler = getattr(globals()[name], "_dispatcher", globals()[name])
        results = getattr(compiler, "overloads", {}).values()
        seen.append((name, [(str(each.signature), each.fndesc.abi_tags) for each in results]))
    return seen
"""


class Program:
    def __init__(self, seed, size, *, threads):
        self._random = random.Random(seed)
        self._names, self._callable, self.source = [], [], ""
        kinds = [self._function] * 3 + [self._ufunc, self._recursive, self._with_a_default, self._overload]
        for number in range(size):
            name = f"f{seed}_{number}"
            self.source += self._random.choice(kinds + [self._parallel] * threads)(name) + "\n"
            self._names.append(name)
        self.observer = f"NAMES = {self._names}\n{OBSERVE}"

    def calls(self):
        """Some calls in some order, with the outermost function among them."""
        names = [self._callable[-1], *self._random.choices(self._callable, k=3)]
        self._random.shuffle(names)
        return [f"{name}({self._random.choice(ARGUMENTS)})" for name in names]

    def _expression(self):
        choose = self._random.choice
        callees = self._random.sample(self._names, min(len(self._names), choose([1, 2])))
        return " + ".join(f"{name}({choose(['x', 'x', 'x * 0.5', '2'])})" for name in callees) or choose(LEAVES)

    def _function(self, name):
        self._callable.append(name)
        body = f"{self._expression()} + {self._random.choice(LEAVES)}"
        return f"@njit({self._random.choice(FLAGS)})\ndef {name}(x): return {body}"

    def _with_a_default(self, name):
        self._callable.append(name)
        return f"@njit\ndef {name}(x, gain=2.5): return gain * ({self._expression()})"

    def _ufunc(self, name):
        self._callable.append(name)
        return f"@vectorize\ndef {name}(x): return {self._expression()}"

    def _overload(self, name):
        return f"@register_jitable\ndef {name}(x): return {self._expression()}"

    def _recursive(self, name):
        self._callable.append(name)
        step = self._random.choice(["x / 2", "x - 1"])
        return (
            f"@njit\ndef {name}(x):\n    if not 1 < x < 9: return 1.0\n    return {name}({step}) + {self._expression()}"
        )

    def _parallel(self, name):
        self._callable.append(name)
        loop = "total = 0\n    for i in prange(4): total += i"  # of integers, which add up alike in any order
        return f"@njit(parallel=True)\ndef {name}(x):\n    {loop}\n    return total + {self._expression()}"

"""Functions whose source is copied into a written module, each only if it is needed.

They share a namespace with the user's code, so each imports what it uses for itself, and has no annotations.
"""

# mypy: ignore-errors


def _open_values(version):
    """Open the file of values that could not be written as source. Give it, and a function that reads them in order."""
    import pathlib
    import pickle

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, expression):
            return eval(expression, globals())  # something that this module has defined by now

    def take(wanted):
        name, value = unpickler.load()
        if name != wanted:
            raise ImportError(f"{file.name} holds {name} next, and not {wanted}; keep these lines in their order")
        return value

    file = pathlib.Path(__file__).with_suffix(".values.pickle").open("rb")
    if file.readline().strip() != version.encode():
        raise ImportError(f"{file.name} was not exported together with {__file__}")
    unpickler = Unpickler(file)
    return file, take


def _instance(cls, /, **attributes):
    """An object with these attributes, whose `__init__` has not run."""
    made = object.__new__(cls)
    vars(made).update(attributes)
    return made


def _code_inside(outer):
    """The code of the function that stands inside `outer`. It comes after that of any lambda among its defaults."""
    return [each for each in outer.__code__.co_consts if hasattr(each, "co_code")][-1]


def _new_cell():
    import types

    return types.CellType()


def _closure(code, cells):
    """A function of this module, over these variables."""
    import types

    return types.FunctionType(code, globals(), closure=cells)


def _cached(function, maxsize, typed):
    """A function with a new, empty cache, as `functools.lru_cache` made it."""
    import functools

    return functools.lru_cache(maxsize, typed)(function)


def _set_attributes(target, attributes):
    """Pickle calls this in place of `__setstate__`."""
    for name, value in attributes.items():
        setattr(target, name, value)


def _append_each(target, items):
    """Fill one of numba's typed lists."""
    for item in items:
        target.append(item)


def _jitted(function, signatures, options):
    """A function that numba compiles with the same signatures and options."""
    import numba

    return numba.jit(signatures, **options)(function)


def _empty_instance(jitclass):
    """An instance whose `__init__` has not run. numba cannot pickle one, and has no `__new__`."""
    import numba

    methods = jitclass.class_type.jit_methods
    if "_allocate" not in vars(jitclass):
        jitclass._allocate = numba.njit(lambda: jitclass())
    own, methods["__init__"] = methods["__init__"], numba.njit(lambda self: None)
    try:
        return jitclass._allocate()
    finally:
        methods["__init__"] = own

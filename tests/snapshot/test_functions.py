"""Lambdas, local functions and unmarked helpers go by value, with all that each version of Python gives them."""

import sys

import pytest

from tests.notebooks import play

pytestmark = pytest.mark.core


def test_slices(warm):
    notebook = """
        # %%
        def prefix(text): return text[:2]
        # %% portable
        def shout(text): return prefix(text).upper()
        def every_other(): return lambda row: row[1::2]
        # %%
        assert (remote(shout, "abc"), remote(every_other(), "abcd"), remote(every_other)("abcd")) == ("AB", "bd", "bd")
    """
    play(warm, notebook)


def test_annotations_that_were_written_assigned_or_edited(warm):
    notebook = """
        # %%
        def written(x: int): pass
        def assigned(x): pass
        def edited(x: int): pass
        assigned.__annotations__ = {"x": str}
        edited.__annotations__["return"] = float
        # %% portable
        def annotations(): return [each.__annotations__ for each in (written, assigned, edited)]
        # %%
        assert remote(annotations) == [{"x": int}, {"x": str}, {"x": int, "return": float}]
    """
    play(warm, notebook)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_an_annotation_that_cannot_be_evaluated(warm):
    warm.run("def helper(x: NotDefinedYet): return x + 1")
    warm.portable("def task(x): return helper(x)")
    assert warm.value("remote(task, 1)") == 2


@pytest.mark.skipif(sys.version_info < (3, 12), reason="it has no type parameters")
def test_type_parameters(warm):
    notebook = """
        # %%
        def helper[T: int, *Ts, **P](x: T) -> T: return x
        # %% portable
        def make():
            def local[T: (str, bytes)](x: T) -> T: return x
            return local
        def describe(function=None):
            function = function or helper
            first = function.__type_params__[0]
            names = [(type(each), each.__name__) for each in function.__type_params__]
            return names, first.__bound__, first.__constraints__, function.__annotations__["x"] is first
        # %%
        assert remote(describe) == describe()
        assert remote(describe, make()) == describe(make()) == describe(remote(make))
    """
    play(warm, notebook)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="it has no `sentinel`")
def test_a_built_in_sentinel_is_one_object_there_and_back(warm):
    notebook = """
        # %% portable
        import pickle
        MISSING = sentinel("MISSING", repr="<missing>")
        def pick(x, default=MISSING): return x if default is MISSING else default
        def give(): return MISSING, repr(MISSING)
        # %%
        assert (remote(pick, 1), remote(pick, 1, MISSING), remote(pick, 1, 2)) == (1, 1, 2)
        assert remote(give) == (MISSING, "<missing>")
        assert b"nbsafe" not in pickle.dumps(MISSING) and pickle.loads(pickle.dumps(MISSING)) is MISSING
    """
    play(warm, notebook)

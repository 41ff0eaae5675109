"""doctest, unittest and pydoc go by `__module__`. Each must say of portable cells what it says of unmarked ones."""

import pytest

from tests.kernel import kernels_in

pytestmark = pytest.mark.core

SHAPES = '''
import dataclasses, functools, unittest

class Refused(ValueError):
    pass

# No docstring, so pydoc looks for comments.
class Shape:
    def area(self):
        "The space inside."

    @property
    def sides(self):
        """
        >>> Shape().sides
        EDITION
        """
        return EDITION

    @classmethod
    def kind(cls):
        """
        >>> Shape.kind()
        <class '__main__.Shape'>
        >>> Shape()  # doctest: +ELLIPSIS
        <__main__.Shape object at ...>
        """
        return cls

@functools.cache
def checked(x):
    """
    >>> checked(-1)
    Traceback (most recent call last):
    Refused: negative
    >>> checked(2)
    'wrong on purpose'
    """
    if x < 0:
        raise Refused("negative")
    return x

events = []

def setUpModule():
    events.append("up")
    unittest.addModuleCleanup(events.append, "clean")

class TestShapes(unittest.TestCase):
    def test_sides(self):
        events.append(self.id())
        self.assertEqual(Shape().sides, EDITION)

    def test_shapes_differ(self):
        events.append(self.id())
        self.assertEqual(Shape(), Shape())
'''
SQUARES = '''
@dataclasses.dataclass
class Square(Shape):
    """
    >>> Square(EDITION).area()
    EDITION
    """
    size: int
    inside: Shape = None

    def area(self):
        return self.size

def grown(square: Square) -> list[Shape]:
    """
    >>> grown(Square(1))
    [Square(size=1, inside=None)]
    """
    return [square]

class TestSquares(unittest.TestCase):
    def test_area(self):
        events.append(str(self))
'''
UNMARKED = """
import doctest, inspect, io, pydoc, sys

def tearDownModule():
    events.append("down")

class TestUnmarked(unittest.TestCase):
    def test_nothing_else(self):
        events.append(self.id())

def examples(obj):
    runner = doctest.DocTestRunner(verbose=False)
    return [(test.name, *runner.run(test, out=len)) for test in doctest.DocTestFinder().find(obj) if test.examples]

def run_tests(*options):
    events.clear()
    runner = unittest.TextTestRunner(io.StringIO())
    result = unittest.main(argv=["", *options], exit=False, testRunner=runner, testLoader=unittest.TestLoader()).result
    return events, result.testsRun, [test.id() for test, _ in result.failures + result.errors]

def manual(obj):
    return pydoc.render_doc(obj, renderer=pydoc.plaintext)
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    with kernels_in(tmp_path_factory.mktemp("tools")) as start:
        yield start(load=False), start()


@pytest.fixture(scope="module", params=["as written", "edited", "run again"])
def same(request, kernels):
    """Gives the value of an expression, which must not depend on whether the cells are portable."""
    plain, marked = kernels
    for cell in SHAPES, SQUARES:
        source = cell.replace("EDITION", "3" if request.param == "as written" else "4")
        plain.run(source)
        marked.portable(source)
    for kernel in kernels:
        kernel.run(UNMARKED + "first = globals().get('first', Shape)")
    assert marked.value("Square.__module__") != "__main__"

    def value(expression):
        expected = plain.value(expression)
        assert marked.value(expression) == expected
        return expected

    return value


def test_doctest_finds_the_same_examples_with_the_same_outcomes(same):
    assert same("tuple(doctest.testmod())")[0] >= 1
    found = set(same("examples(sys.modules['__main__'])"))
    assert {("__main__.checked", 1, 2), ("__main__.Shape.kind", 0, 2), ("__main__.Shape.sides", 0, 1)} <= found
    assert same("examples(grown)") == [("grown", 0, 1)]


def test_unittest_sets_the_notebook_up_once(same):
    events, count, failed = same("run_tests()")
    assert (events[0], events[-2:], len(events)) == ("up", ["down", "clean"], 7)
    assert (count, failed) == (4, ["__main__.TestShapes.test_shapes_differ"])


@pytest.mark.parametrize("options", [("-k", "shapes"), ("-k", "__main__.TestSq*"), ("TestShapes.test_sides",)])
def test_unittest_selects_the_same_tests(same, options):
    assert same(f"run_tests(*{options})")[1] == 1


@pytest.mark.parametrize("subject", ["Shape", "Square", "first", "grown", "checked", "Refused", "Square(1).area"])
def test_help_is_the_same(same, subject):
    assert "in module __main__" in same(f"manual({subject})")


def test_help_on_the_notebook_lists_its_definitions(same):
    assert same("[line in manual(sys.modules['__main__']) for line in ('class Square(Shape)', 'grown(square')]") == [
        True,
        True,
    ]


def test_a_generated_module_is_still_itself(kernels, same):
    assert kernels[1].value("inspect.getmodule(sys.modules[Shape.__module__]).__name__ == Shape.__module__")


def test_the_notebooks_names_can_be_read_and_patched_through_a_definitions_module(kernels, same):
    for kernel in kernels:
        kernel.run("""
            from unittest import mock
            home = sys.modules[Shape.__module__]
            with mock.patch(f"{Shape.__module__}.checked", abs), mock.patch.object(home, "extra", 1, create=True):
                patched = checked(-2), extra
        """)
    assert same("patched, checked.__name__, 'extra' in globals()") == ((2, 1), "checked", False)
    assert same("home.Square is Square, home.events is events, hasattr(home, 'missing')") == (True, True, False)


def test_a_pickle_never_names_a_generated_module_for_what_is_not_in_it(kernels, same):
    kernels[1].run("""
        import cloudpickle, pickle
        def homeless(): pass
        homeless.__module__ = None
        Adopted = type("Adopted", (), {"__module__": str(Shape.__module__)})
    """)
    assert kernels[1].value("pickle.whichmodule(homeless, 'homeless')") == "__main__"
    assert kernels[1].value("b'_make_skeleton_class' in cloudpickle.dumps(Adopted)")
    kernels[1].run("setattr(sys.modules[Shape.__module__], 'Adopted', Adopted)")
    assert kernels[1].value("pickle.loads(pickle.dumps(Adopted)) is Adopted")
    kernels[1].run("delattr(sys.modules[Shape.__module__], 'Adopted')")

import contextlib

import pytest

from tests.kernel import FOLDERS, Kernel, assert_no_faults


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("exhaustive"):
            item.add_marker(pytest.mark.slow)


@contextlib.contextmanager
def kernels_in(folder):
    with contextlib.ExitStack() as stack:

        def start(load=True, with_debugger=False, **environment):
            kernel = Kernel(folder, with_debugger=with_debugger, **environment)
            stack.callback(kernel.close)
            if load:
                kernel.run("%load_ext nbsafe")
            return kernel

        yield start


@pytest.fixture(autouse=True)
def no_faults():
    """However a test starts its processes, it fails if nbsafe logged a fault in one of them."""
    of_wider_fixtures = set(FOLDERS)
    yield
    used = list(FOLDERS)
    FOLDERS.intersection_update(of_wider_fixtures)
    for folder in used:
        assert_no_faults(folder)


@pytest.fixture
def start_kernel(tmp_path):
    """Starts kernels that share one folder and one store."""
    with kernels_in(tmp_path) as start:
        yield start


@pytest.fixture
def kernel(start_kernel):
    """A new kernel with nbsafe loaded."""
    return start_kernel()


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    """One kernel for a whole test file, for tests that would spend most of their time importing."""
    with kernels_in(tmp_path_factory.mktemp("shared")) as start:
        yield start()

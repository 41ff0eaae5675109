import contextlib

import pytest

from tests.kernel import Kernel


@contextlib.contextmanager
def kernels_in(folder):
    with contextlib.ExitStack() as stack:

        def start(load=True, **environment):
            kernel = Kernel(folder, **environment)
            stack.callback(kernel.close)
            if load:
                kernel.run("%load_ext nbsafe")
            return kernel

        yield start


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

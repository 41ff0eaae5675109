import pytest

from tests.workers import WORKERS


@pytest.fixture(scope="module")
def warm(shared_kernel):
    """A kernel in which `remote(function, *args)` runs a call in one warm spawned worker."""
    shared_kernel.run(WORKERS["executor"])
    return shared_kernel

import pytest

from tests.kernel import FOLDERS, assert_no_faults, kernels_in
from tests.workers import require, with_workers


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("exhaustive"):
            item.add_marker(pytest.mark.slow)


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


@pytest.fixture(scope="module", params=["spawn", "forkserver", "fork", "joblib", "distributed"])
def _each_kind_of_worker(request, tmp_path_factory):
    require(request.param)
    with kernels_in(tmp_path_factory.mktemp(request.param)) as start:
        kernel = with_workers(start(), request.param)
        kernel.workers = request.param
        yield kernel


@pytest.fixture
def anywhere(_each_kind_of_worker):
    """A kernel with warm workers, once for each start method and library."""
    return _each_kind_of_worker


@pytest.fixture(scope="module")
def _spawning(shared_kernel):
    return with_workers(shared_kernel)


@pytest.fixture
def warm(_spawning):
    """A kernel with one warm spawned worker, shared by the file's tests."""
    return _spawning


@pytest.fixture
def fresh(kernel):
    """The same, for one test alone."""
    return with_workers(kernel)

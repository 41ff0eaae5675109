import zipfile
from importlib.util import find_spec

import pytest

from tests.browser import packages
from tests.browser.app import App, Notebook7
from tests.browser.server import Server, chromium, find_chromium


def pytest_collection_modifyitems(items):
    """Whichever test comes first pays for npm's download, the build, the server and the page."""
    for item in items:
        if "release" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(900))


def require(*modules):
    if missing := [name for name in modules if find_spec(name) is None]:
        packages.unavailable(f'{", ".join(missing)} not installed: pip install ".[browser]"')


@pytest.fixture(scope="session")
def build_tools():
    require("build", "hatchling", "pip")


@pytest.fixture(scope="session")
def release(build_tools, tmp_path_factory):
    """The sdist and the wheel."""
    from filelock import FileLock

    # Under pytest-xdist each process comes here, and all of them build in labextension/.
    with FileLock(tmp_path_factory.getbasetemp().parent / "nbsafe-build.lock"):
        sdist, wheel = packages.build(tmp_path_factory.mktemp("release"))
    with zipfile.ZipFile(wheel) as archive:
        if not any(packages.EXTENSION.as_posix() in name for name in archive.namelist()):
            packages.unavailable("the extension did not build: try `npm ci && npm run build` in labextension/")
    return sdist, wheel


@pytest.fixture(scope="session")
def browser_tools():
    require("playwright", "jupyterlab", "notebook")
    if find_chromium() is None:
        packages.unavailable("there is no Chromium on PATH or at NBSAFE_CHROMIUM")


@pytest.fixture(scope="session")
def installed(browser_tools, release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    packages.install(release[1], folder)
    return folder


@pytest.fixture(scope="package")
def server(installed, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("jupyter"), installed) as server:
        yield server


@pytest.fixture(scope="module")
def browser(browser_tools):
    """Playwright runs an event loop on this thread, so it must not outlast the module."""
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def loaded_lab(server, browser):
    app = App(browser, server)
    app.visit("lab")
    app.close_all()  # what the workspace remembers of another module
    return app


def tidied_after(app):
    app.errors.clear()
    yield app
    app.close_all()
    assert [error for error in app.errors if "/extensions/nbsafe/" in error] == []


@pytest.fixture
def lab(loaded_lab):
    """JupyterLab with nothing open. The page is shared, since loading it costs more than most tests."""
    yield from tidied_after(loaded_lab)


@pytest.fixture
def notebook7(server, browser):
    app = Notebook7(browser, server)
    yield from tidied_after(app)
    app.page.close()


@pytest.fixture(params=["lab", pytest.param("notebook7", marks=pytest.mark.slow)])
def app(request, release):
    """Each of the two front ends."""
    return request.getfixturevalue(request.param)

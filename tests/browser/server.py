"""A Jupyter server that sees an installed wheel of nbsafe, and a Chromium to visit it with."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import psutil

from tests.kernel import environment

QUIET = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false"},
    "@jupyterlab/docmanager-extension/plugin": {"autosave": False},
    # Cells that are off screen have no editor in this mode, which is the hard case.
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "full"},
}


def find_chromium():
    names = [os.environ.get("NBSAFE_CHROMIUM"), "chromium", "chromium-browser", "google-chrome"]
    return next((path for name in names if name and (path := shutil.which(name))), None)


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=["--disable-gpu", "--disable-quic"])
        try:
            yield browser
        finally:
            browser.close()


class Server:
    """Serves JupyterLab at /lab and, if it is installed, Notebook at /notebooks."""

    def __init__(self, folder, installed, python=sys.executable):
        self.root = folder / "notebooks"
        self.root.mkdir()
        self.token = secrets.token_hex()
        self.runtime = folder / "runtime"
        self.log = folder / "server.log"
        for plugin, values in SETTINGS.items():
            path = folder / "settings" / f"{plugin}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values), encoding="utf-8")
        # A long traceback would push the cells under test off the screen.
        profile = folder / "ipython" / "profile_default"
        profile.mkdir(parents=True)
        (profile / "ipython_config.py").write_text("c.InteractiveShell.xmode = 'Minimal'\n", encoding="utf-8")
        # The server may be in an environment of its own, as for an old JupyterLab. Kernels are always in this one.
        kernel = folder / "data" / "kernels" / "python3"
        kernel.mkdir(parents=True)
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec = {"argv": command, "display_name": "Python 3", "language": "python", "metadata": {"debugger": True}}
        (kernel / "kernel.json").write_text(json.dumps(spec), encoding="utf-8")
        variables = environment(
            folder,
            PYTHONPATH=str(installed),
            JUPYTER_PATH=os.pathsep.join(map(str, [folder / "data", installed / "share" / "jupyter"])),
            JUPYTER_CONFIG_DIR=str(folder / "config"),
            JUPYTER_DATA_DIR=str(folder / "data"),
            JUPYTER_RUNTIME_DIR=str(self.runtime),
            JUPYTERLAB_SETTINGS_DIR=str(folder / "settings"),
            JUPYTERLAB_WORKSPACES_DIR=str(folder / "workspaces"),
            JUPYTER_TOKEN=self.token,
        )
        options = [
            "--no-browser",
            "--ip=127.0.0.1",
            "--port=0",
            "--LabApp.expose_app_in_browser=True",
            "--JupyterNotebookApp.expose_app_in_browser=True",
            "--ServerApp.jpserver_extensions=jupyter_lsp=False",
            *QUIET,
        ]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            options.append("--allow-root")
        with self.log.open("wb") as log:
            self.process = psutil.Popen(
                [python, "-m", "jupyterlab", *options],
                cwd=self.root,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        try:
            self.url = f"http://127.0.0.1:{self._wait_for_port()}"
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        family = []
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [self.process, *self.process.children(recursive=True)]
            self.process.terminate()  # it shuts its kernels down
            psutil.wait_procs([self.process], timeout=20)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _wait_for_port(self):
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            for path in self.runtime.glob("jpserver-*.json"):
                with contextlib.suppress(ValueError):  # half written
                    return json.loads(path.read_text(encoding="utf-8"))["port"]
            time.sleep(0.1)
        raise AssertionError(f"the server did not start\n{self.log.read_text(encoding='utf-8', errors='replace')}")

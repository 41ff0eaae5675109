"""Installs nbsafe into `.venv` in this folder, then runs the tour notebook or the tests. It needs only Python."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
TOUR = "example_notebooks/tour.ipynb"

# Runs inside `.venv`. A notebook's text output is all that a terminal can show.
SHOW_TOUR = """
import sys, textwrap, nbclient, nbformat

def show(cell, **_):
    print(textwrap.indent(cell.source, "" if cell.cell_type == "markdown" else "    "))
    for output in cell.get("outputs", []):
        print(output.get("text") or output.get("data", {}).get("text/plain", ""))
    print()

sys.stdout.reconfigure(errors="replace")
notebook = nbformat.read(sys.argv[1], as_version=4)
show_text = lambda cell, **_: cell.cell_type == "markdown" and show(cell)
nbclient.NotebookClient(notebook, timeout=600, on_cell_start=show_text, on_cell_executed=show).execute()
"""


def python(*arguments: str) -> None:
    # A kernel may be started as plain `python`, which must then be this one.
    path = os.pathsep.join([str(PYTHON.parent), os.environ.get("PATH", "")])
    if status := subprocess.call([str(PYTHON), *arguments], cwd=ROOT, env={**os.environ, "PATH": path}):
        sys.exit(status)


def install(extras: str) -> None:
    print(f"Installing nbsafe[{extras}] into {ROOT / '.venv'}", flush=True)
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True, symlinks=os.name != "nt")
    python("-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--editable", f".[{extras}]")
    python("-m", "compileall", "-q", "nbsafe")  # as a plain install would; every worker imports it


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["tour", "lab", "test"], help="lab opens the tour in JupyterLab")
    parser.add_argument("rest", nargs=argparse.REMAINDER, help="passed on to JupyterLab or pytest")
    options = parser.parse_args()
    if options.task == "tour":
        install("tour")
        python("-c", SHOW_TOUR, TOUR)
        print("To see the plot, and warnings as JupyterLab shows them: python quickstart.py lab")
    elif options.task == "lab":
        install("tour,lab")
        python("-m", "jupyterlab", TOUR, *options.rest)
    else:
        has_browser = "NBSAFE_CHROMIUM" in os.environ or any(map(shutil.which, BROWSERS))
        install("test,browser" if has_browser else "test")
        python("-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile", *options.rest)


if __name__ == "__main__":
    main()

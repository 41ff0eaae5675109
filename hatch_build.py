"""Puts the JupyterLab extension into the wheel and the sdist, building it first where it is missing or out of date.

Without Node.js, or if the build fails, the package is made without it: all else in nbsafe works, and `%load_ext nbsafe`
tells the user how to get the rest.
"""

from __future__ import annotations

import hashlib
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = ("package.json", "package-lock.json", "tsconfig.json", "schema/*.json", "src/*.ts", "style/*.css")
STAMP = "sources.sha256"
NPM_TIMEOUT_SECONDS = 600


class LabExtensionHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        folder = Path(self.root, "labextension")
        try:
            build_if_stale(folder)
        except (OSError, subprocess.SubprocessError) as error:
            self.app.display_warning(f"nbsafe is being packaged without its JupyterLab extension: {error}")
            return
        if self.target_name == "sdist":
            build_data["artifacts"].append("/labextension/dist")
        else:
            build_data["shared_data"]["labextension/dist"] = "share/jupyter/labextensions/nbsafe"


def build_if_stale(folder: Path) -> None:
    """Goes by content, because unpacking an sdist does not keep the order of modification times."""
    digest = digest_of_sources(folder)
    stamp = folder / "dist" / STAMP
    if stamp.is_file() and stamp.read_text(encoding="ascii") == digest:
        return
    npm = shutil.which("npm")
    if npm is None:
        raise FileNotFoundError("Node.js (npm) was not found")
    if not dependencies_are_installed(folder):
        run(folder, npm, "ci", "--include=dev", "--ignore-scripts", "--no-audit", "--no-fund")
    run(folder, npm, "run", "build")
    stamp.write_text(digest, encoding="ascii")


def digest_of_sources(folder: Path) -> str:
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(folder).as_posix() for pattern in SOURCES for path in folder.glob(pattern)):
        digest.update(name.encode() + b"\0" + (folder / name).read_bytes() + b"\0")
    return digest.hexdigest()


def dependencies_are_installed(folder: Path) -> bool:
    installed = folder / "node_modules" / ".package-lock.json"
    return installed.is_file() and installed.stat().st_mtime >= (folder / "package-lock.json").stat().st_mtime


def run(folder: Path, *command: str) -> None:
    subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, check=True, timeout=NPM_TIMEOUT_SECONDS)

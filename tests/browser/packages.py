"""Building and installing nbsafe as a user would, but with the build tools at hand, so without a network."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXTENSION = Path("share", "jupyter", "labextensions", "nbsafe")


def unavailable(reason):
    if os.environ.get("NBSAFE_REQUIRE_BROWSER") == "1":
        pytest.fail(f"NBSAFE_REQUIRE_BROWSER is set, but {reason}", pytrace=False)
    pytest.skip(reason)


def python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        timeout=900,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def build(folder):
    """Makes the sdist, and the wheel from the sdist, as for a release."""
    python("-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


def install(source, folder, **variables):
    """Puts the package at `folder/nbsafe` and its data under `folder/share`. Returns what pip said."""
    options = ["--verbose", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    return python("-m", "pip", "install", *options, "--target", folder, source, **variables)

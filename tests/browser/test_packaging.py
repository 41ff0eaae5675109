"""Every way of installing gives the extension if it can, and succeeds if it cannot."""

import graphlib
import json
import os
import re
import shutil
import subprocess

import pytest

import nbsafe
from tests.browser.packages import EXTENSION, ROOT, install, unavailable


@pytest.fixture
def checkout(build_tools, tmp_path):
    folder = tmp_path / "checkout"
    made = shutil.ignore_patterns("node_modules", "dist", "lib", "__pycache__")
    for name in ("nbsafe", "labextension"):
        shutil.copytree(ROOT / name, folder / name, ignore=made)
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture
def no_node(tmp_path):
    """An empty folder to use as PATH."""
    (tmp_path / "bin").mkdir()
    return tmp_path / "bin"


def assert_has_extension(folder):
    manifest = json.loads((folder / EXTENSION / "package.json").read_text(encoding="utf-8"))
    assert manifest["version"] == nbsafe.__version__
    assert (folder / EXTENSION / manifest["jupyterlab"]["_build"]["load"]).is_file()
    assert (folder / EXTENSION / "schemas" / "nbsafe" / "plugin.json").is_file()


def assert_has_only_the_package(folder, said):
    assert (folder / "nbsafe" / "__init__.py").is_file()
    assert not (folder / EXTENSION).exists()
    assert "without its JupyterLab extension" in said


@pytest.mark.parametrize("kind", ["sdist", "wheel"])
def test_a_release_needs_no_node(release, kind, no_node, tmp_path):
    install(release[kind == "wheel"], tmp_path / "site", PATH=str(no_node))
    assert_has_extension(tmp_path / "site")


def test_a_checkout_installs_without_node(checkout, no_node, tmp_path):
    said = install(checkout, tmp_path / "site", PATH=str(no_node))
    assert_has_only_the_package(tmp_path / "site", said)


def test_a_checkout_installs_when_the_build_fails(checkout, no_node, tmp_path):
    npm = no_node / ("npm.cmd" if os.name == "nt" else "npm")
    npm.write_text("exit /b 7\n" if os.name == "nt" else "#!/bin/sh\nexit 7\n", encoding="ascii")
    npm.chmod(0o755)
    said = install(checkout, tmp_path / "site", PATH=str(no_node))
    assert_has_only_the_package(tmp_path / "site", said)
    assert "exit status 7" in said


def test_a_build_of_older_sources_is_not_shipped(release, checkout, no_node, tmp_path):
    shutil.copytree(ROOT / "labextension" / "dist", checkout / "labextension" / "dist")
    (checkout / "labextension" / "src" / "newer.ts").write_text("export {};\n", encoding="utf-8")
    said = install(checkout, tmp_path / "site", PATH=str(no_node))
    assert_has_only_the_package(tmp_path / "site", said)


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_a_git_url_builds_the_extension_where_node_exists(checkout, tmp_path):
    if None in (shutil.which("npm"), shutil.which("git")):
        unavailable("Node.js or git is not installed")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--message=All"]):
        subprocess.run([*git, *arguments], cwd=checkout, check=True, capture_output=True, timeout=60)
    # In production, npm leaves out build tools by default.
    install(f"git+{checkout.as_uri()}", tmp_path / "site", NODE_ENV="production")
    assert_has_extension(tmp_path / "site")


def test_no_files_of_the_extension_import_each_other():
    imports = {
        path.stem: re.findall(r"from '\./(\w+)'", path.read_text(encoding="utf-8"))
        for path in (ROOT / "labextension" / "src").glob("*.ts")
    }
    assert "card" in imports["index"]
    assert list(graphlib.TopologicalSorter(imports).static_order())[-1] == "index"  # a circle raises

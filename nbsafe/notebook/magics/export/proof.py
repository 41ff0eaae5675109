"""Imports the exported module in a new process that cannot import nbsafe."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

_SECONDS = 300
_IMPORT = """
import importlib.util, json, sys
name, path, sys.path[:] = json.load(sys.stdin)
sys.modules["nbsafe"] = None
spec = importlib.util.spec_from_file_location(name, path)
sys.modules[name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[name])
"""


def why_import_fails(path: Path) -> str | None:
    request = json.dumps([path.stem, str(path.resolve()), [each for each in sys.path if isinstance(each, str)]])
    # No bytecode: its timestamp counts whole seconds, so it could pass for that of the next export.
    command = [sys.executable, "-B", "-X", "utf8", "-c", _IMPORT]
    try:
        done = subprocess.run(command, input=request.encode(), capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it had not finished after {_SECONDS} s"
    except OSError as error:
        return f"Python could not be started: {error}"
    if done.returncode == 0:
        return None
    lines = done.stderr.decode(errors="replace").strip().splitlines()
    ours = [number for number, line in enumerate(lines) if path.name in line and line.lstrip().startswith("File ")]
    place = lines[ours[-1] : ours[-1] + 2] if ours else []
    return "\n  ".join(dict.fromkeys([*map(str.strip, place), *lines[-1:]])) or f"it ended with code {done.returncode}"

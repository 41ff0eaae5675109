from typing import Any

from nbsafe.diagnostics import issued
from nbsafe.notebook import fix


def propose(warning: dict[str, Any], history: Any, cells: Any, *, add: bool) -> dict[str, Any]:
    found = issued.find(warning["id"])
    assert found is not None
    return fix.propose([found], history, cells, add=add)

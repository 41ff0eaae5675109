"""The shell's log of cells, as the guard sees it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from nbsafe.definitions.source.cell import Cell
from nbsafe.hooks.state import InheritedState


class CellLog(Protocol):
    """What the guard needs of the shell's log of cells."""

    @property
    def began(self) -> float: ...
    @property
    def cells(self) -> Sequence[Cell]: ...
    @property
    def files(self) -> Mapping[str, Cell]: ...
    @property
    def running(self) -> Cell | None: ...


class _NoCells(NamedTuple):
    began: float = float("inf")
    cells: Sequence[Cell] = ()
    files: Mapping[str, Cell] = {}
    running: Cell | None = None


class ShellLog(InheritedState):
    """For `nbsafe.check`, to which the user passes nothing but an object. A script has no cells."""

    def __init__(self) -> None:
        self.log: CellLog = _NoCells()

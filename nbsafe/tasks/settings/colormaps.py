"""Takes the default colormap along with its name.

sns.set_theme()  # the default is now "rocket", which only a process that has imported seaborn knows
"""

from __future__ import annotations

from typing import Any


class Named(str):
    colormap: Any
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        """A cell that is run again may register other colours under the same name."""
        return str.__eq__(self, other) is True and (type(other) is not Named or bool(self.colormap == other.colormap))

    def __ne__(self, other: object) -> bool:
        return not self == other


def registered(matplotlib: Any) -> dict[str, Any]:
    """Private: the table behind `colormaps`, whose public face gives a new copy each time."""
    table = getattr(getattr(matplotlib, "colormaps", None), "_cmaps", None)
    return table if type(table) is dict else {}


def with_colormap(matplotlib: Any, name: object) -> object:
    if not isinstance(name, str) or name not in getattr(matplotlib, "colormaps", ()):
        return name
    named = Named(name)
    named.colormap = matplotlib.colormaps[name]
    return named


def lend(matplotlib: Any, named: Named) -> str:
    """Gives the plain name. The colormap makes way for its package's own, which could not be registered otherwise."""
    registry, lent = matplotlib.colormaps, str(named)
    if lent in registry and registry[lent] != named.colormap:
        registry.unregister(lent)
    if lent not in registry:
        register = registry.register
        register(named.colormap, name=lent)

        def register_in_its_place(cmap: Any, *, name: str | None = None, **options: Any) -> None:
            if (name or getattr(cmap, "name", None)) == lent:
                registry.unregister(lent)
            register(cmap, name=name, **options)

        registry.register = register_in_its_place
    return lent

"""The settings, for `%config NBSafe.name = value` or an IPython configuration file.

The parts of nbsafe that they govern read them from the one `NBSafe` object that the first `%load_ext` makes.
"""

from __future__ import annotations

from typing import Any

from traitlets import Bool, Enum, Float, Int, List, TraitError, Unicode, observe, validate
from traitlets.config import Configurable

from nbsafe.compiled import settings as cache_settings

_MB = 2**20


class NBSafe(Configurable):
    auto = Bool(False, help="Treat every cell as portable, as `%portable auto` does.").tag(config=True)
    guard = Enum(
        ["warn", "raise", "off"], "warn", help="What to do before a parallel call that would fail or go stale."
    ).tag(config=True)
    ignore: List[str] = List(Unicode(), help='Codes never to show, such as ["NB401"].').tag(config=True)
    assume_spawn = Bool(False, help="Judge forked calls as Windows and macOS would run them.").tag(config=True)
    check_timeout = Float(60.0, min=0.1, help="Seconds that `%portable check` waits for its worker.").tag(config=True)
    worker_output = Bool(True, help="Show what portable tasks print, log, warn of and display.").tag(config=True)
    progress = Bool(True, help="Show a line of progress under a long parallel call.").tag(config=True)
    compile_cache = Bool(True, help="Share numba's machine code between the kernel and workers.").tag(config=True)
    compile_cache_mb = Int(
        cache_settings.DEFAULT_LIMIT_BYTES // _MB, min=0, help="How large the compile cache may grow, in megabytes."
    ).tag(config=True)

    @validate("ignore")
    def _known_codes(self, proposal: Any) -> list[str]:
        """Puts the codes in capitals, and refuses one that nbsafe never had. A retired code is accepted."""
        from nbsafe.diagnostics.catalogue import CODES, RETIRED

        codes = [code.strip().upper() for code in proposal["value"]]
        if unknown := [code for code in codes if code not in CODES and code not in RETIRED]:
            raise TraitError(f"nbsafe has no code {unknown[0]!r}. The codes are {', '.join(CODES)}.")
        return codes

    @observe("compile_cache", "compile_cache_mb")
    def _configure_compile_cache(self, change: Any) -> None:
        cache_settings.configure(self.compile_cache, self.compile_cache_mb * _MB)

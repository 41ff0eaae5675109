"""Every process that starts with this folder on its path logs what numba compiles, and what nbsafe says of it."""

import logging
import os

from nbsafe.hooks.patches import Patches

FOLDER = os.environ["COMPILATION_LOGS"]


def count_compilations(event):
    class Counter(event.Listener):
        def on_start(self, started):
            if started.data["name"].startswith(("native_lowering", "native_parfor_lowering")):
                with open(os.path.join(FOLDER, "compilations.log"), "a", encoding="utf-8") as log:
                    log.write(f"{os.getpid()} {started.data['qualname']}\n")

        def on_end(self, ended):
            pass

    event.register("numba:run_pass", Counter())


def log_nbsafe(_):
    logger = logging.getLogger("nbsafe")
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logger.addHandler(logging.FileHandler(os.path.join(FOLDER, "nbsafe.log"), encoding="utf-8", delay=True))


Patches().when_imported("numba.core.event", count_compilations)
Patches().when_imported("numba.core.event", log_nbsafe)

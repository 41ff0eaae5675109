"""A name that other modules import from here until they have moved."""

from nbsafe.tasks import mailbox
from nbsafe.tasks.settings.comparing import KernelSettings


class Host:
    output_lock = mailbox.OUTPUT_LOCK

    @classmethod
    def here(cls) -> "Host":
        return cls()

    @property
    def reader(self) -> KernelSettings:
        return KernelSettings.here()

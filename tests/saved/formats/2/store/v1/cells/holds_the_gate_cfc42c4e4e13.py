# nbsafe store format 1, sha256 491148f6bcc1007a8c6763834c38cee7502708c4bd908ceaa8de30c984376b55
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""

import random
import xml.dom
import xml.dom.minidom
from dataclasses import MISSING
from os import environ
from random import random as draw
from nbsafe.wire.errors import NotPortableError


def holds_the_gate(): return HOLDER["gate"] is GATE and not GATE.locked()


def uses_a_shared_lock(): return SHARED_LOCK.acquire()


def has_the_marker(marker): return MARKERS[0] is marker and MISSING is marker


def reads_the_environment(): return environ["PINNED"]


def parses(text): return xml.dom.minidom.parseString(text).documentElement.tagName


def error_class(): return NotPortableError


def draws():
    random.seed(1)
    return draw()


def uses_a_default(lock=LOCAL_LOCK): return lock.acquire()

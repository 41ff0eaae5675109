# nbsafe store format 1, sha256 92092048acd7b5f6d7aac0622ccc5445f6cffda27cf7d9a64423e539c7b662e7
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""

import random
import xml.dom
import xml.dom.minidom
from dataclasses import MISSING
from os import environ
from random import random as draw
from nbsafe.errors import NotPortableError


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

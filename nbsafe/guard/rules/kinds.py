"""The kinds of object that cannot be sent: how to recognise one, what to call it, and what to do instead.

The walk finds out whether an object travels, and a kind supplies the words. Classes are recognised by their names, so
no library is imported. A kind with an empty pattern is not in `_KINDS`, and is chosen by a function below.
"""

from __future__ import annotations

import contextlib
import io
import re
import sys
from typing import Any, NamedTuple

from nbsafe.guard.objects import attributes, class_attribute, is_a, is_users_own
from nbsafe.guard.walk.picklers import travels_only_at_start


class ObjectKind(NamedTuple):
    """A family of objects, with the words for it: `noun` for the message, `reason` for a note, `advice` for help."""

    classes: str  # a pattern for "module.Class", which is tried on the object's class and on each of its bases
    noun: str
    reason: str
    advice: str
    can_reopen: bool = False  # each worker can safely make its own, in place of a global


GENERATOR = ObjectKind(
    r"builtins\.(async_)?generator$",
    "a generator",
    "a generator is a paused function, and cannot be copied to another process",
    "turn it into a list with `list(...)` if it ends, or make the generator inside the task",
)
MODULE = ObjectKind(
    r"builtins\.module$",
    "a module",
    "this library cannot send a module",
    "import the module at the top of the notebook and use it by name, instead of passing or storing it",
)
DATABASE = ObjectKind(
    r"(sqlite3|_?duckdb|psycopg2?|pymysql|MySQLdb|pyodbc|oracledb|sqlalchemy\.engine)\b.*([cC]onn|[cC]ursor|Engine)"
    r"|pymongo\b.*MongoClient|redis\b.*Redis$",
    "a database connection",
    "a connection belongs to the process that opened it",
    "send the database's address instead, and connect inside the task",
    can_reopen=True,
)
MEMORY_DATABASE = ObjectKind(
    "",
    "a connection to a database in memory",
    "its tables exist only in the kernel, so a worker that connected in the same way would find it empty",
    "read the rows in the notebook and send them as arguments, or copy the database to a new file and connect to that "
    "inside the task",
)
NETWORK = ObjectKind(
    r"_?socket\.socket$|ssl\.SSL|http\.client\.|ftplib\.|paramiko\.|botocore\.client\.|httpx\.Client"
    r"|multiprocess(ing)?\.connection\.",
    "a network connection",
    "a connection belongs to the process that opened it",
    "send the address instead, and connect inside the task",
    can_reopen=True,
)
FILE = ObjectKind(
    r"_io\._IOBase$|h5py\.|netCDF4\.|tables\.file\.|zipfile\.ZipFile|tarfile\.|mmap\.|tempfile\._Temp|rasterio\.io"
    r"|pysam\.|_csv\.|pandas\.io\.parsers\.readers\.TextFileReader",
    "an open file",
    "an open file belongs to the process that opened it",
    "send the file's name instead, and open it inside the task",
    can_reopen=True,
)
OUTPUT_FILE = ObjectKind(
    "",
    "a file that is open for writing",
    "it belongs to the process that opened it, and workers that each opened it would overwrite one another",
    "return what the task would write, and write it in the notebook",
)
ARCHIVE = ObjectKind(
    r"numpy\..*NpzFile$",
    "an open `.npz` file",
    "`np.load` keeps the file open, and reads each array only when it is asked for",
    "read it whole, with `dict(np.load(...))`",
)
LIBRARY = ObjectKind(
    r"_?ctypes\.(CDLL|_?CFuncPtr)$",
    "a loaded C library",
    "its functions have addresses that are valid in this process alone",
    "send the library's file name instead, and load and configure it inside the task",
    can_reopen=True,
)
SHARED = ObjectKind(
    "",
    "a `multiprocessing` lock, queue or shared value",
    "a worker can be given one of these only while it starts",
    "make it with a manager, as in `multiprocessing.Manager().Queue()`, `.Lock()` or `.Value(...)`",
)
_KINDS = [
    GENERATOR,
    MODULE,
    ObjectKind(
        r"(_thread|threading)\.(lock|_?R?Lock|Condition|Event|Semaphore|Barrier)$",
        "a thread lock",
        "a lock from `threading` works only inside one process",
        "use `multiprocessing.Manager().Lock()` instead, or leave the lock out if workers share nothing",
    ),
    ObjectKind(
        r"_?queue\.\w*Queue$",
        "a thread queue",
        "a queue from `queue` works only inside one process",
        "use `multiprocessing.Manager().Queue()` instead",
    ),
    ObjectKind(
        r"threading\.Thread$|subprocess\.Popen$|concurrent\.futures\._base\.|distributed\.client\.Client$"
        r"|multiprocess(ing)?\.(pool\.Pool|process\.BaseProcess|managers\.BaseManager)$",
        "a pool, process or thread",
        "it can be controlled only by the process that started it",
        "keep it in a local variable of the code that makes the call, where the task cannot reach it",
    ),
    ObjectKind(
        r"ipykernel\.iostream\.OutStream$",
        "the notebook's output stream",
        "it belongs to the kernel",
        "use `print(...)` inside the task, or write `sys.stdout` there in full",
    ),
    ObjectKind(
        r"tqdm\.std\.tqdm$|rich\.progress\.Progress$",
        "a progress bar",
        "it draws on the notebook, which workers cannot reach",
        "leave it out of the task, and put it around the results instead, as in `tqdm(pool.imap(...))`",
    ),
    DATABASE,
    NETWORK,
    ARCHIVE,
    LIBRARY,
    FILE,  # last, since some of the others are file objects too
]
_IN_MEMORY = re.compile(r""":memory:|mode=memory|sqlite://["']|duckdb\.connect\(\)""")


def kind_of(obj: object) -> ObjectKind | None:
    """The first kind that matches the object's class or one of its bases, or None."""
    names = [f"{base.__module__}.{base.__name__}" for base in type(obj).__mro__]
    kind = next((kind for kind in _KINDS if any(re.match(kind.classes, name) for name in names)), None)
    if kind is FILE and _is_open_for_writing(obj):
        return OUTPUT_FILE
    return kind or (SHARED if travels_only_at_start(obj) else None)


def unknown_kind(obj: object) -> ObjectKind:
    """General words, for an object that cannot be sent and is of no known kind."""
    return ObjectKind(
        "",
        f"an object of type `{type(obj).__name__}`",
        "objects of this type cannot be copied to another process",
        "send what is needed to make it, and make it inside the task",
        can_reopen=True,
    )


def is_handle(obj: object) -> bool:
    """Whether it is a connection, a file or a C library, or a cursor or function of one."""
    return not is_a(obj, io.StringIO) and kind_of(obj) in (DATABASE, NETWORK, FILE, ARCHIVE, LIBRARY)


def _is_open_for_writing(file: Any) -> bool:
    """Whether a file can be written to, by its `mode` or else its `writable()`. False if neither answers.

    Files, archives and h5py keep `open`'s letters. For one of the user's classes, `mode` is read from the `__dict__`,
    as asking for it could run their code.
    """
    with contextlib.suppress(Exception):
        mode = attributes(file).get("mode") if is_users_own(file) else file.mode
        return not set("wax+").isdisjoint(mode) if type(mode) is str else bool(file.writable())
    return False


def of_database(connection: Any, connecting_source: str) -> ObjectKind:
    """Tells a database in memory from others. Connecting again, the usual remedy, would give an empty one.

    SQLite is asked. For other drivers, `connecting_source` is searched, which is the line that made the connection. If
    that does not show it, the reason gains a caution.
    """
    sqlite3 = sys.modules.get("sqlite3")
    if sqlite3 is not None and is_a(connection, sqlite3.Cursor):
        connection = connection.connection
    if sqlite3 is not None and is_a(connection, sqlite3.Connection):
        with contextlib.suppress(sqlite3.Error):  # it is closed, or only another thread may use it
            cursor = sqlite3.Cursor(connection)  # one of its own, without the user's `row_factory`
            _, _, file = cursor.execute("pragma database_list").fetchall()[0]
            return DATABASE if file else MEMORY_DATABASE
    if _IN_MEMORY.search(connecting_source):
        return MEMORY_DATABASE
    caution = "if this database is in memory, copy it to a file first, or workers will find it empty"
    return DATABASE._replace(reason=f"{DATABASE.reason}; {caution}")


def may_have_uncommitted(obj: object) -> bool:
    """Whether it is a connection with changes that a new one would not see. Only SQLite's says for certain."""
    if kind_of(obj) is not DATABASE or class_attribute(type(obj), "commit") is None:
        return False
    sqlite3 = sys.modules.get("sqlite3")
    with contextlib.suppress(Exception):  # it is closed
        return not (sqlite3 and is_a(obj, sqlite3.Connection)) or bool(obj.in_transaction)
    return False

"""The kinds of object that cannot be sent: how to recognise one, what to call it, and what to do instead.

The walk finds out whether an object travels, and a kind supplies the words. Classes are recognised by their names, so
no library is imported.
"""

from __future__ import annotations

import contextlib
import enum
import sys
from typing import Any

from nbsafe.definitions.parts import own_variables
from nbsafe.guard.objects import has_class, is_users_own
from nbsafe.guard.walk.walker import travels_only_at_start


class Kind(enum.Enum):
    """A family of objects, with a noun for the message and general advice for the help."""

    GENERATOR = "a generator", "turn it into a list with `list(...)` if it ends, or make the generator inside the task"
    MODULE = "a module", "import it at the top of the notebook and use it by name, instead of passing or storing it"
    LOCK = "a thread lock", "use `multiprocessing.Manager().Lock()`, or leave the lock out if workers share nothing"
    QUEUE = "a thread queue", "use `multiprocessing.Manager().Queue()` instead"
    SHARED = (
        "a `multiprocessing` lock, queue or shared value",
        "make it from a `multiprocessing.Manager()` instead, and use a `Lock()` from that for any `get_lock()`",
    )
    POOL = "a pool, process or thread", "keep it in a local variable of the code that makes the call"
    STREAM = "the notebook's output stream", "use `print(...)` inside the task, or write `sys.stdout` there in full"
    PROGRESS = "a progress bar", "leave it out of the task, and put it around the results, as in `tqdm(pool.imap(...))`"
    DATABASE = "a database connection", "send the database's address instead, and connect inside the task"
    MEMORY_DATABASE = (
        "a connection to a database in memory",
        "send the rows, or copy the database to a file and use that",
    )
    NETWORK = "a network connection", "send the address instead, and connect inside the task"
    ARCHIVE = "an open `.npz` file", "read it whole, with `dict(np.load(...))`"
    TYPED = "a numba typed container", "send its contents as a plain list, dict or array, and fill one inside the task"
    LIBRARY = "a loaded C library", "send the library's file name instead, and load and configure it inside the task"
    FILE = "an open file", "send the file's name instead, and open it inside the task"
    OUTPUT_FILE = "a file that is open for writing", "return what the task would write, and write it in the notebook"
    OTHER = "", "send what is needed to make it, and make it inside the task"

    def __init__(self, noun: str, advice: str) -> None:
        self.noun, self.advice = noun, advice


# Each worker can safely open one of these for itself. Workers that each opened an output file would overwrite it.
HANDLES = (Kind.DATABASE, Kind.NETWORK, Kind.LIBRARY, Kind.FILE)

# Patterns for `has_class`. The first that matches counts, so files come last: some of the others are files too.
_CLASSES = {
    Kind.GENERATOR: r"builtins\.(async_)?generator$",
    Kind.MODULE: r"builtins\.module$",
    Kind.LOCK: r"(_thread|threading)\.(lock|_?R?Lock|Condition|Event|Semaphore|Barrier)$",
    Kind.QUEUE: r"_?queue\.\w*Queue$",
    Kind.POOL: r"threading\.Thread$|subprocess\.Popen$|concurrent\.futures\._base\.|distributed\.client\.Client$"
    r"|multiprocess(ing)?\.(pool\.Pool|process\.BaseProcess|managers\.BaseManager)$",
    Kind.STREAM: r"ipykernel\.iostream\.OutStream$",
    Kind.PROGRESS: r"tqdm\.std\.tqdm$|rich\.progress\.Progress$",
    Kind.DATABASE: r"(sqlite3|_?duckdb|psycopg2?|pymysql|MySQLdb|pyodbc|oracledb|sqlalchemy\.engine)\b"
    r".*([cC]onn|[cC]ursor|Engine)|pymongo\b.*MongoClient|redis\b.*Redis$",
    Kind.NETWORK: r"_?socket\.socket$|ssl\.SSL|http\.client\.|ftplib\.|paramiko\.|botocore\.client\.|httpx\.Client"
    r"|multiprocess(ing)?\.connection\.",
    Kind.ARCHIVE: r"numpy\..*NpzFile$",
    Kind.TYPED: r"numba\.typed\.",
    Kind.LIBRARY: r"_?ctypes\.(CDLL|_?CFuncPtr)$",
    Kind.FILE: r"_io\._IOBase$|h5py\.|netCDF4\.|tables\.file\.|zipfile\.ZipFile|tarfile\.|mmap\.|tempfile\._Temp"
    r"|rasterio\.io|pysam\.|_csv\.|pandas\.io\.parsers\.readers\.TextFileReader",
}

# Why one cannot be sent, where there is more to say than that it belongs to one process.
_REASONS = {
    Kind.GENERATOR: "a generator is a paused function, and cannot be copied to another process",
    Kind.MODULE: "this library cannot send a module",
    Kind.SHARED: "a worker can be given one of these only while it starts",
    Kind.PROGRESS: "it draws on the notebook, which workers cannot reach",
    Kind.ARCHIVE: "`np.load` keeps the file open, and reads each array only when it is asked for",
    Kind.LIBRARY: "its functions have addresses that are valid in this process alone",
    Kind.OUTPUT_FILE: "it belongs to one process, and workers that each opened it would overwrite one another",
    Kind.OTHER: "objects of this type cannot be copied to another process",
}


def kind_of(obj: object) -> Kind:
    """The first kind that matches the object's class or one of its bases."""
    otherwise = Kind.SHARED if travels_only_at_start(obj) else Kind.OTHER
    kind = next((kind for kind, pattern in _CLASSES.items() if has_class(obj, pattern)), otherwise)
    return Kind.OUTPUT_FILE if kind is Kind.FILE and _is_open_for_writing(obj) else kind


def noun_for(obj: object) -> str:
    return kind_of(obj).noun or f"an object of type `{type(obj).__name__}`"


def reason_for(kind: Kind) -> str:
    return _REASONS.get(kind, "it belongs to one process")


def _is_open_for_writing(file: Any) -> bool:
    """Whether a file can be written to, by its `mode` or else its `writable()`. False if neither answers.

    Files, archives and h5py keep `open`'s letters. For one of the user's classes, `mode` is read from the `__dict__`,
    as asking for it could run their code.
    """
    with contextlib.suppress(Exception):
        mode = own_variables(file).get("mode") if is_users_own(file) else file.mode
        return not set("wax+").isdisjoint(mode) if type(mode) is str else bool(file.writable())
    return False


def is_in_memory(database: Any) -> bool | None:
    """Whether a connection or cursor is to a database in memory, which a worker that connected would find empty.

    Only SQLite is asked. None for other drivers, and for a connection that is closed or is another thread's.
    """
    with contextlib.suppress(Exception):
        connection = database.connection if has_class(database, r"sqlite3\.Cursor$") else database
        cursor = sys.modules["sqlite3"].Cursor(connection)  # one of its own, without the user's `row_factory`
        _, _, file = cursor.execute("pragma database_list").fetchall()[0]
        return not file
    return None

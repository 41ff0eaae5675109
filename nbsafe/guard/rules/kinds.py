"""What to call an object that cannot be sent, and what to do about one of its kind."""

from __future__ import annotations

import contextlib
import io
import re
import sys
from types import AsyncGeneratorType, CoroutineType, GeneratorType, ModuleType
from typing import Any, NamedTuple

from nbsafe.guard.objects import attributes, is_a, is_users_own
from nbsafe.guard.walk.picklers import travels_only_at_start


class Making(NamedTuple):
    do: str
    does: str


class Kind(NamedTuple):
    noun: str
    reason: str
    advice: str
    advice_for_attribute: str = ""  # when an instance of the user's class holds it
    making: Making | None = None  # if each worker can safely make its own, in place of a global


GENERATOR = Kind(
    "a generator",
    "a generator is a paused function, and cannot be copied to another process",
    "turn it into a list with `list(...)` if it ends, or make the generator inside the task",
    "keep the generator's inputs on the object instead, and make the generator in `__iter__` or where it is used",
)
COROUTINE = Kind(
    "an unfinished `async` call",
    "it belongs to this process's event loop",
    "send the `async` function and its arguments instead, and run it inside the task with `asyncio.run(...)`",
)
THREAD_LOCK = Kind(
    "a thread lock",
    "a lock from `threading` works only inside one process",
    "use `multiprocessing.Manager().Lock()` instead, or leave the lock out if workers share nothing",
)
THREAD_QUEUE = Kind(
    "a thread queue",
    "a queue from `queue` works only inside one process",
    "use `multiprocessing.Manager().Queue()` instead",
)
SHARED = Kind(
    "a `multiprocessing` lock, queue or shared value",
    "a worker can be given one of these only while it starts",
    "make it with a manager, as in `multiprocessing.Manager().Queue()`, or pass it in the pool's `initargs`",
)
FILE = Kind(
    "an open file",
    "an open file belongs to the process that opened it",
    "send the file's name instead, and open it inside the task",
    "keep the file's name on the object instead, and open the file in the method that uses it",
)
OUTPUT_FILE = Kind(
    "a file that is open for writing",
    "it belongs to the process that opened it, and workers that each opened it would overwrite one another",
    "return what the task would write, and write it in the notebook",
)
ARCHIVE = Kind(
    "an open `.npz` file",
    "`np.load` keeps the file open, and reads each array only when it is asked for",
    "read it whole, with `dict(np.load(...))`",
)
DATABASE = Kind(
    "a database connection",
    "a connection belongs to the process that opened it",
    "send the database's address instead, and connect inside the task",
    "keep the database's address on the object instead, and connect in the method that uses it",
    Making("connect", "connects"),
)
MEMORY_DATABASE = Kind(
    "a connection to a database in memory",
    "its tables exist only in the kernel, so a worker that connected in the same way would find it empty",
    "read the rows in the notebook and send them as arguments, or copy the database to a new file and connect to that "
    "inside the task",
)
UNCOMMITTED_DATABASE = DATABASE._replace(
    reason=f"{DATABASE.reason}; commit this one first, as a new connection will not have its latest changes"
)
UNKNOWN_DATABASE = DATABASE._replace(
    reason=f"{DATABASE.reason}; if this database is in memory, copy it to a file first, or workers will find it empty"
)
NETWORK = Kind(
    "a network connection",
    "a connection belongs to the process that opened it",
    "send the address instead, and connect inside the task",
    "keep the address on the object instead, and connect in the method that uses it",
    Making("connect", "connects"),
)
WORKERS = Kind(
    "a pool, process or thread",
    "it can be controlled only by the process that started it",
    "keep it in a variable of its own that the task does not use",
    "keep it in a local variable of the method that uses it, instead of on the object",
)
MODULE = Kind(
    "a module",
    "this library cannot send a module",
    "import the module at the top of the notebook and use it by name, instead of passing or storing it",
)
VIEW = Kind(
    "a view of a dictionary",
    "`.keys()`, `.values()` and `.items()` give live views, which this library cannot send",
    "turn it into a list with `list(...)`",
)
CONSOLE = Kind(
    "the notebook's output stream",
    "it belongs to the kernel",
    "use `print(...)` inside the task, or write `sys.stdout` there in full",
)
PROGRESS_BAR = Kind(
    "a progress bar",
    "it draws on the notebook, which workers cannot reach",
    "leave it out of the task, and put it around the results instead, as in `tqdm(pool.imap(...))`",
)
WEAK_REFERENCE = Kind(
    "a weak reference",
    "it points into this process's memory",
    "hold the object itself instead of a `weakref` to it",
)
LIBRARY = Kind(
    "a loaded C library",
    "its functions have addresses that are valid in this process alone",
    "send the library's file name instead, and load it inside the task",
    "keep the library's file name on the object instead, and load it in the method that uses it",
    Making("load it", "loads it"),
)
THREAD_LOCAL = Kind(
    "a per-thread store",
    "it belongs to the threads of this process",
    "use a plain dict or object instead; each worker gets its own copy",
)

_IN_MEMORY = re.compile(r""":memory:|mode=memory|sqlite://["']|duckdb\.connect\(\)""")

# Matched against "module.Class" for the object's class and each of its bases.
_PATTERNS = [
    (r"(_thread|threading)\.(lock|_?R?Lock|Condition|Event|Semaphore|Barrier)$", THREAD_LOCK),
    (r"_?queue\.\w*Queue$", THREAD_QUEUE),
    (
        r"(sqlite3|_?duckdb|psycopg2?|pymysql|MySQLdb|pyodbc|oracledb|sqlalchemy\.engine)\b.*(Conn|[cC]ursor|Engine|conn)",
        DATABASE,
    ),
    (r"pymongo\b.*MongoClient|redis\b.*Redis$", DATABASE),
    (r"_?socket\.socket$|ssl\.SSL|http\.client\.|ftplib\.|paramiko\.|botocore\.client\.|httpx\.Client", NETWORK),
    (r"multiprocess(ing)?\.connection\.", NETWORK),
    (r"h5py\.|netCDF4\.|tables\.file\.|zipfile\.ZipFile|tarfile\.|mmap\.|tempfile\._Temp|rasterio\.io|pysam\.", FILE),
    (r"threading\.Thread$|subprocess\.Popen$|concurrent\.futures\._base\.|distributed\.client\.Client$", WORKERS),
    (r"multiprocess(ing)?\.(pool\.Pool|process\.BaseProcess|managers\.BaseManager)$", WORKERS),
    (r"numpy\..*NpzFile$", ARCHIVE),
    (r"_csv\.|pandas\.io\.parsers\.readers\.TextFileReader", FILE),
    (r"ipykernel\.iostream\.OutStream$", CONSOLE),
    (r"tqdm\.std\.tqdm$|rich\.progress\.Progress$", PROGRESS_BAR),
    (r"(weakref|builtins)\.(ReferenceType|weakref)$", WEAK_REFERENCE),
    (r"_?ctypes\.(CDLL|_?CFuncPtr)$", LIBRARY),
    (r"_thread\._local$|_contextvars\.ContextVar$", THREAD_LOCAL),
    (r"builtins\.o?dict_(keys|values|items)$", VIEW),
]


def kind_of(obj: object) -> Kind | None:
    if is_a(obj, GeneratorType) or is_a(obj, AsyncGeneratorType):
        return GENERATOR
    if is_a(obj, CoroutineType):
        return COROUTINE
    if is_a(obj, ModuleType):
        return MODULE
    names = [f"{base.__module__}.{base.__name__}" for base in type(obj).__mro__]
    kind = next((kind for pattern, kind in _PATTERNS if any(re.match(pattern, name) for name in names)), None)
    if kind is FILE or (kind is None and is_a(obj, io.IOBase.__mro__[1])):
        return OUTPUT_FILE if _is_open_for_writing(obj) else FILE
    return kind or (SHARED if travels_only_at_start(obj) else None)


def _is_open_for_writing(file: Any) -> bool:
    """Files, archives and h5py keep `open`'s letters. A class from a cell is not asked, as that would run its code."""
    with contextlib.suppress(Exception):
        mode = attributes(file).get("mode") if is_users_own(file) else file.mode
        return not set("wax+").isdisjoint(mode) if type(mode) is str else bool(file.writable())
    return False


def of_database(connection: Any, connecting_line: str) -> Kind:
    """Connecting again is the usual remedy, but it gives an empty database if this one is in memory."""
    sqlite3 = sys.modules.get("sqlite3")
    if sqlite3 is not None and is_a(connection, sqlite3.Cursor):
        connection = connection.connection
    if sqlite3 is not None and is_a(connection, sqlite3.Connection):
        with contextlib.suppress(sqlite3.Error):  # it is closed, or only another thread may use it
            cursor = sqlite3.Cursor(connection)  # one of its own, without the user's `row_factory`
            if not cursor.execute("pragma database_list").fetchall()[0][2]:
                return MEMORY_DATABASE
            return UNCOMMITTED_DATABASE if connection.in_transaction else DATABASE
    return MEMORY_DATABASE if _IN_MEMORY.search(connecting_line) else UNKNOWN_DATABASE


def unknown_kind(obj: object) -> Kind:
    return Kind(
        f"an object of type `{type(obj).__name__}`",
        "objects of this type cannot be copied to another process",
        "send what is needed to make it, and make it inside the task",
        "keep what is needed to make it on the object instead, and make it in the method that uses it",
        Making("make it", "makes it"),
    )

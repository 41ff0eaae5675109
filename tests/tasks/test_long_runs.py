"""After many tasks under the same settings, the rest find those in a temporary file."""

from tests.tasks.conftest import with_workers

LOOK = """
import decimal, os
def look(n):
    return decimal.getcontext().prec, os.environ.get("TOKEN")
"""
FILES = """
import pathlib
from nbsafe.tasks.kernel.dispatch import Dispatcher
def files():
    return [pathlib.Path(each.path) for each in Dispatcher.here().settings_files._by_content.values()]
"""


def test_settings_follow_every_task_and_the_environment_is_in_no_file(kernel):
    with_workers(kernel, "spawn").portable(LOOK)
    kernel.run(FILES + "os.environ['TOKEN'] = 'hunter2'")
    for precision in (5, 28, 5):
        kernel.run(f"decimal.getcontext().prec = {precision}")
        assert kernel.value("set(pool.imap(look, range(300)))") == {(precision, "hunter2")}
    assert kernel.value("[b'hunter2' in file.read_bytes() for file in files()]") == [False, False]


def test_a_file_that_has_gone_is_told_of_and_not_named_again(kernel):
    with_workers(kernel, "spawn").portable(LOOK)
    kernel.run(FILES + "decimal.getcontext().prec = 5")
    result = kernel.attempt("""
        list(pool.imap(look, range(300)))
        pool.map(abs, range(300), 1)
        files()[0].unlink()
        list(pool.imap(look, range(300)))
    """)
    assert result.error is None
    assert [warning["code"] for warning in result.warnings] == ["NB306"]
    assert kernel.value("set(pool.imap(look, range(300)))") == {(5, None)}

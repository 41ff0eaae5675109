"""Which values a worker sees, and when it keeps its own."""

import pytest

from tests.notebooks import play
from tests.workers import require

pytestmark = pytest.mark.core


def test_values_are_those_at_submit(warm):
    notebook = """
        # %% portable
        def scaled(x): return x * SCALE + SEEN[-1]
        # %%
        futures, SEEN = [], []
        for SCALE in range(30):
            SEEN.append(SCALE)
            futures.append(_pool.submit(scaled, 10))
        lazily = _pool.map(scaled, range(50))
        SCALE = SEEN = None
        assert [future.result() for future in futures] == list(range(0, 330, 11))
        assert list(lazily) == [29 * x + 29 for x in range(50)]
    """
    play(warm, notebook)


def test_two_maps_that_take_turns_in_one_worker_keep_their_values(warm):
    notebook = """
        # %% portable
        def scaled(x): return x * SCALE
        def items():
            global SCALE
            for x in range(6):
                if x == 3:
                    SCALE = 100
                    assert list(_pool.map(scaled, range(3))) == [0, 100, 200]
                yield x
        # %%
        SCALE = 2
        assert list(_pool.map(scaled, items())) == [0, 2, 4, 6, 8, 10]
    """
    play(warm, notebook)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_worker_keeps_its_own_state_until_the_kernel_rebinds_it(warm, method):
    require(method)
    notebook = f"""
        # %% portable
        import functools, itertools
        offset, STATE, LOADS = 0, {{}}, []
        def prepare(value):
            global offset
            offset = STATE["base"] = value
        @functools.cache
        def model():
            LOADS.append(1)
        def read():
            model()
            return offset, dict(STATE), len(LOADS)
        # %%
        pool = multiprocessing.get_context({method!r}).Pool(1, prepare, (100,))
        assert pool.apply(read) == pool.apply(read) == (100, {{"base": 100}}, 1)
        # %%
        assert pool.apply(read)[0] == 100
        offset = 0
        assert pool.apply(read) == (0, {{"base": 100}}, 1)
        STATE = {{}}
        assert pool.apply(read) == (0, {{}}, 1)
        pool.terminate()
    """
    play(warm, notebook)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_reset_in_a_loop_a_branch_or_a_function_empties_a_workers_cache(warm, method):
    require(method)
    notebook = f"""
        # %% portable
        import functools, pathlib
        FILE = pathlib.Path("k.txt")
        K, model, MEMO, LOADS = 0, None, {{}}, []
        @functools.cache
        def load(): return int(FILE.read_text())
        def read():
            global model
            if model is None:
                model = [K]
                LOADS.append(K)
            return model[0], MEMO.setdefault("k", K), load()
        def loads(): return len(LOADS)
        def reset(k):
            global K, model
            K, model = k, None
            MEMO.clear()
            FILE.write_text(str(k))
            load.cache_clear()
        def experiment(k):
            reset(k)
            return pool.apply(read)
        # %%
        pool = multiprocessing.get_context({method!r}).Pool(1)
        for K in (1, 2, 3):
            model = None
            MEMO.clear()
            FILE.write_text(str(K))
            load.cache_clear()
            assert [pool.apply(read) for _ in range(3)] == [(K, K, K)] * 3
        # %%
        assert pool.apply(read) == (3, 3, 3) and pool.apply(loads) == 3  # once for each pass
        assert [experiment(4), experiment(5), *map(experiment, (6, 7))] == [(k, k, k) for k in (4, 5, 6, 7)]
        assert pool.apply(read) == (7, 7, 7) and pool.apply(loads) == 7
        # %%
        reset(8)
        # %%
        while True:
            assert pool.apply(read)[0] == K
            K, model = K + 1, None
            if K == 11:
                break
        # %%
        assert pool.apply(read) == (11, 8, 8)
        if K:
            K, model = 12, None
        assert pool.apply(read) == (12, 8, 8)
        pool.terminate()
    """
    play(warm, notebook)


MEMO = """
    # %% portable
    import itertools
    CONFIG, MEMO, FILLS = {"k": [0]}, {}, []
    def read(*_):
        if not MEMO:
            MEMO["k"] = CONFIG["k"][0]
            FILLS.append(1)
        return MEMO["k"]
    def fills(): return len(FILLS)
    # %%
    found, k = [], CONFIG["k"]
    def call(): found.append({*_pool.map(read, range(20))})
    assert remote(read) == 0
    # %%
"""
LIKE_PASSES = {
    "while": "while k[0] < 3:\n    k[0] += 1\n    MEMO.clear()\n    call()",
    "until break": "while True:\n    k[0] += 1\n    MEMO.clear()\n    call()\n    if k == [3]:\n        break",
    "reset last": "k[0] = 1\nMEMO.clear()\nwhile k[0] < 4:\n    call()\n    k[0] += 1\n    MEMO.clear()",
    "equal items": "for step in [1, 1, 1]:\n    k[0] += step\n    MEMO.clear()\n    call()",
    "submits": "while k[0] < 3:\n    k[0] += 1\n    MEMO.clear()\n"
    "    found.append({future.result() for future in [_pool.submit(read) for _ in range(20)]})",
    "called by a library": "def trial(step):\n    k[0] += step\n    MEMO.clear()\n    call()\n[*map(trial, [1] * 3)]",
}
SHARED_LINES = {
    "in a loop": "for n in range(1, 4):\n    k[0] = n\n    MEMO.clear(); call()",
    "in a function": "def trial(n): k[0] = n; MEMO.clear(); call()\n[*map(trial, (1, 2, 3))]",
    "on each line": "k[0] += 1; MEMO.clear(); call()\n" * 3,
    "all on one": "k[0] += 1; MEMO.clear(); call(); " * 3,
    "in a branch": "if k:\n    " + "k[0] += 1; MEMO.clear(); call(); " * 3,
}


@pytest.mark.parametrize("name", [*LIKE_PASSES, *SHARED_LINES])
def test_a_reset_counts_in_passes_that_look_alike_and_on_the_line_of_the_call(warm, name):
    play(warm, MEMO + "    pass")
    cell = {**LIKE_PASSES, **SHARED_LINES}[name]
    (warm.portable if cell.startswith("def ") else warm.run)(cell)  # an unmarked function's resets are not seen
    assert warm.value("found, remote(fills) <= 4") == ([{1}, {2}, {3}], True)  # not once for each task


WITHIN_A_PASS = {
    "a loop": "for step in (1, 2):\n        k[0] += 1\n        call()",
    "two statements": "trial(1)\n    trial(1)",
    "a helper's loop": "sweep()",
    "a comprehension": "[trial(1) for _ in range(2)]",
    "a library": "heapq.nsmallest(2, [1, 1], key=lambda step: trial(step) or 0)",
}


@pytest.mark.parametrize("name", WITHIN_A_PASS)
def test_a_change_within_a_pass_does_not_count_its_reset_again(warm, name):
    play(warm, MEMO + "    import heapq")
    warm.run("def trial(step):\n    k[0] += step\n    call()\ndef sweep():\n    for step in (1, 1): trial(step)")
    warm.run(f"for name in 'ab':\n    MEMO.clear()\n    {WITHIN_A_PASS[name]}")
    assert warm.value("found") == [{1}, {1}, {3}, {3}]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_reset_that_is_yet_to_run_does_not_undo_an_initializer(warm, method):
    require(method)
    notebook = f"""
        # %% portable
        STATE = {{}}
        def prepare(value): STATE["offset"] = value
        def read(): return STATE["offset"] + SCALE
        def start(): return multiprocessing.get_context({method!r}).Pool(1, prepare, (10,))
        # %%
        SCALE, pool = 0, start()
        found = pool.apply(read); STATE.clear(); pool.terminate()
        assert found == 10
        # %%
        for name in "ab":
            with start() as pool:
                for SCALE in range(3):
                    assert pool.apply(read) == 10 + SCALE
            STATE.clear()
    """
    play(warm, notebook)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_reset_before_a_pool_starts_does_not_undo_its_initializer(warm, method):
    require(method)
    notebook = f"""
        # %% portable
        def prepare(value):
            global offset
            offset = value
        def read(): return offset
        def start(value):
            global offset
            offset = None
            return multiprocessing.get_context({method!r}).Pool(1, prepare, (value,))
        # %%
        for value in (1, 2):
            offset = None
            with multiprocessing.get_context({method!r}).Pool(1, prepare, (value,)) as pool:
                assert pool.apply(read) == value
                assert pool.apply(read) == value
        # %%
        pool = start(3)
        assert pool.apply(read) == 3
        # %%
        assert pool.apply(read) == 3
        pool.terminate()
    """
    play(warm, notebook)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_what_an_initializer_did_outlives_a_change_to_a_global_that_shares_an_object(warm, method):
    require(method)
    notebook = f"""
        # %% portable
        config = {{"size": 1, "rows": []}}
        state, untouched = {{"rows": config["rows"]}}, [config["rows"]]
        def prepare(): state["model"] = len(untouched)
        def use(): return state.get("model"), config["size"], untouched[0] is config["rows"]
        # %%
        with multiprocessing.get_context({method!r}).Pool(1, prepare) as pool:
            assert pool.apply(use) == (1, 1, True)
            config["size"] = 2
            assert pool.apply(use) == (1, 2, True)
    """
    play(warm, notebook)


def test_a_task_gives_its_own_workers_its_present_globals(warm):
    notebook = """
        # %% portable
        FACTOR = 1
        def inner(x): return x * FACTOR
        def outer(factor):
            global FACTOR
            FACTOR = factor
            with concurrent.futures.ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
                return pool.submit(inner, 2).result()
        # %%
        assert remote(outer, 60) == 120
    """
    play(warm, notebook)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_objects_that_stay_in_workers_follow_the_globals(warm, method):
    require(method)
    notebook = f"""
        # %% portable
        class Given:
            def read(self): return FIRST
        class Made:
            def read(self): return SECOND
        def prepare(given):
            global STAYING
            STAYING = given, Made()
        def use(): return [each.read() for each in STAYING]
        # %%
        FIRST = SECOND = 0
        with multiprocessing.get_context({method!r}).Pool(1, prepare, (Given(),)) as pool:
            for FIRST, SECOND in [(0, 0), (1, 2)]:
                assert pool.apply(use) == [FIRST, SECOND]
    """
    play(warm, notebook)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_small_object_does_not_fill_a_pipe_with_the_globals_of_its_class(warm, method):
    require(method)
    notebook = f"""
        # %% portable
        DATA = bytes(1_000_000)
        class Message:
            def size(self): return len(DATA)
        def answer(inbox, outbox): outbox.put((inbox.recv().size(), Message()))
        # %%
        context = multiprocessing.get_context({method!r})
        (ours, theirs), outbox = context.Pipe(), context.Queue()
        ours.send(Message())
        process = context.Process(target=answer, args=(theirs, outbox), daemon=True)
        process.start()
        process.join(60)
        size, message = outbox.get(timeout=1)
        assert (process.exitcode, size, type(message)) == (0, 1_000_000, Message)
    """
    play(warm, notebook)


def test_an_enum_whose_values_do_not_equal_their_copies(warm):
    warm.portable("import enum, types\nclass Step(enum.Enum):\n    FIRST = types.new_class('Payload')()")
    assert warm.value("remote(getattr, Step.FIRST, 'name')") == "FIRST"


def test_a_deleted_class_attribute_is_freed(warm):
    warm.portable("import gc, numpy, weakref\nclass Holder:\n    data = numpy.zeros(1_000_000)")
    warm.run("assert remote(getattr, Holder, 'data').size\nreference = weakref.ref(Holder.data)\ndel Holder.data")
    assert warm.value("gc.collect() >= 0, reference(), remote(hasattr, Holder, 'data')") == (True, None, False)


def test_a_task_sees_no_ipython(warm):
    warm.portable("def shell():\n    try: return get_ipython()\n    except NameError: return open.__module__")
    assert warm.value("remote(shell)") in ("io", "_io")


def test_a_forked_worker_inherits_what_cannot_be_pickled(warm):
    require("fork")
    notebook = """
        # %% portable
        context = multiprocessing.get_context("fork")
        DONE = context.Value("i", 0)
        def count(x, lock=DONE.get_lock()):
            with lock:
                DONE.value += x
        # %%
        class Unmarked: pass
        with context.Pool(2) as pool:
            assert type(pool.apply(Unmarked)) is Unmarked
            pool.map(count, range(10))
        assert DONE.value == 45
    """
    play(warm, notebook)


def test_queues_and_proxies_stay_shared(warm):
    notebook = """
        # %% portable
        context = multiprocessing.get_context("spawn")
        manager = context.Manager()
        QUEUE, SHARED = context.Queue(), manager.list()
        def report(): QUEUE.put("from a global queue")
        def note(x): SHARED.append(x)
        # %%
        process = context.Process(target=report)
        process.start()
        assert QUEUE.get(timeout=60) == "from a global queue"
        process.join()
        remote(note, 1), remote(note, 2)
        assert list(SHARED) == [1, 2]
        manager.shutdown()
    """
    play(warm, notebook)


def test_a_global_that_cannot_travel_explains_itself_and_spares_the_worker(warm):
    warm.portable("ROWS = (n for n in range(3))\ndef first(use): return next(ROWS) if use else 'unused'")
    result = warm.attempt("print(remote(first, False))\nremote(first, True)")
    assert result.stdout == "unused\n"
    assert result.error.startswith("NotPortableError: the global `ROWS` could not be sent")
    warm.run("ROWS = iter([7])")
    assert warm.value("remote(first, True)") == 7


def test_a_definition_that_fails_in_a_worker_fails_the_task_alone(warm):
    warm.portable(
        """
        import os
        KERNEL = os.getpid()
        def only_here(function):
            assert os.getpid() == KERNEL, "not in a worker"
            return function
        @only_here
        def fussy(): pass
        @only_here
        class Fussy:
            def method(self): pass
        """
    )
    error = warm.attempt("remote(fussy)").error
    assert error.startswith("NotPortableError: `fussy` from In [") and "not in a worker" in error
    assert warm.attempt("remote(Fussy().method)").error.startswith("NotPortableError: `Fussy` from In [")
    assert warm.value("remote(abs, -1)") == 1


def test_a_result_does_not_take_the_kernel_back_in_time(warm):
    notebook = """
        # %% portable
        import time
        class Ticket:
            desk = "north"
        def issue():
            time.sleep(0.2)
            return Ticket(), Ticket.desk
        # %%
        pending = _pool.submit(issue)
        Ticket.desk = "south"
        ticket, desk = pending.result()
        assert (type(ticket), desk, Ticket.desk) == (Ticket, "north", "south")
    """
    play(warm, notebook)


def test_submodules_that_the_kernel_imported(warm):
    notebook = """
        # %%
        import xml.dom.pulldom
        # %% portable
        def kind(name): return getattr(xml.dom, name).__name__
        # %%
        assert remote(kind, "pulldom") == "xml.dom.pulldom"
    """
    play(warm, notebook)


def test_an_argument_that_is_also_a_global_is_one_object(warm):
    notebook = """
        # %% portable
        class Paint: pass
        RED, BLUE = Paint(), Paint()
        NAMES = {RED: "red", BLUE: "blue"}
        def name_of(paint): return NAMES[paint], paint is RED
        # %%
        assert [remote(name_of, paint) for paint in (RED, BLUE)] == [("red", True), ("blue", False)]
    """
    play(warm, notebook)


def test_tasks_that_wait_on_a_cluster_keep_their_values(start_kernel):
    require("distributed")
    notebook = """
        # %% portable
        def scaled(x, gate): return x * SCALE
        # %%
        import distributed, time
        with distributed.Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as client:
            gate = client.submit(time.sleep, 1)
            futures = []
            for SCALE in (1, 2, 3):
                futures.append(client.submit(scaled, 10, gate))
            SCALE = 99
            assert client.gather(futures) == [10, 20, 30]
    """
    play(start_kernel(), notebook)


def test_joblib_memory_is_shared_with_workers_and_follows_edits(warm):
    cell = """
        import joblib, warnings
        warnings.simplefilter("ignore")
        memory = joblib.Memory("cache", verbose=0)
        def counted(x):
            with open("calls.txt", "a") as calls: calls.write("x")
            return x + 1
        @memory.cache
        def decorated(x): return counted(x)
        wrapped = memory.cache(counted)
    """
    for _ in range(2):
        warm.portable(cell)
        assert warm.value("remote(decorated, 1), decorated(1), wrapped(2), remote(wrapped, 2)") == (2, 2, 3, 3)
        assert (warm.folder / "calls.txt").read_text() == "xx"
    warm.portable(cell.replace("x + 1", "x + 2").replace("return counted(x)", "return -counted(x)"))
    assert warm.value("remote(decorated, 1), remote(wrapped, 2)") == (-3, 4)


def test_cloudpickle_still_has_the_tables_that_are_shared_with_joblib():
    from cloudpickle import cloudpickle

    from nbsafe.snapshot.pickling.class_tracking import TABLES

    assert all(hasattr(cloudpickle, name) for name in TABLES)

"""Portable objects on the user's own queues and pipes."""

import pytest

from tests.notebooks import play
from tests.snapshot.test_large_values import spooled
from tests.workers import require

pytestmark = pytest.mark.core


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_each_waiting_message_keeps_its_values_until_it_is_read_and_no_longer(start_kernel, tmp_path, method):
    require(method)
    notebook = f"""
        # %% portable
        import gc, multiprocessing
        def first_byte(): return BLOCK[0]
        def consume(inbox, outbox, count):
            functions = [inbox.get() for _ in range(count)]
            outbox.put([function() for function in functions])
        # %%
        context = multiprocessing.get_context({method!r})
        inbox, outbox = context.SimpleQueue(), context.Queue()
        for n in range(5):  # nobody is reading yet, and a pipe on Windows holds only 8 kB
            BLOCK = bytes([n]) * 100_000
            inbox.put(first_byte)
        # %%
        del BLOCK
        gc.collect()
        # %%
        reader = context.Process(target=consume, args=(inbox, outbox, 5))
        reader.start()
        assert outbox.get(timeout=120) == list(range(5))
        reader.join()
        # %%
        pass
    """
    (tmp_path / "tmp").mkdir()
    temporary = str(tmp_path / "tmp")
    play(start_kernel(TMPDIR=temporary, TEMP=temporary, TMP=temporary), notebook)
    assert spooled(tmp_path) == []


def test_a_manager_passes_messages_on_whole(warm):
    notebook = """
        # %% portable
        def first_byte(): return BLOCK[0]
        def drain(queue): return [queue.get()() for _ in range(3)]
        # %%
        with multiprocessing.get_context("spawn").Manager() as manager:
            queue = manager.Queue()
            for n in range(3):
                BLOCK = bytes([n]) * 100_000
                queue.put(first_byte)
            assert remote(drain, queue) == [0, 1, 2]
    """
    play(warm, notebook)


def test_a_message_over_the_network_needs_no_file_of_the_senders(warm):
    notebook = """
        # %% portable
        BLOCK = bytes([7]) * 100_000
        def first_byte(): return BLOCK[0]
        # %%
        import threading
        from multiprocessing.connection import Client, Listener
        with Listener(("127.0.0.1", 0)) as listener, Client(listener.address) as near, listener.accept() as far:
            for sender, reader in [(near, far), (far, near)]:
                threading.Thread(target=sender.send, args=(first_byte,)).start()
                message = reader.recv_bytes()
                assert b"nbsafe-values" not in message and BLOCK in message
                assert remote(eval, f"__import__('pickle').loads({message!r})()", {}) == 7
    """
    play(warm, notebook)


def test_a_global_that_goes_back_to_an_earlier_value_between_messages(kernel):
    kernel.portable("""
        FAST, SLOW = [1], [2]
        class Fit:
            def run(self): return CONFIG, FAST, SLOW
        class Score:
            def run(self): return CONFIG, FAST, SLOW
        def serve(jobs, answers):
            for job in iter(jobs.get, None): answers.put(job.run()[0])
    """)
    kernel.run("""
        import multiprocessing
        context = multiprocessing.get_context("spawn")
        jobs, answers = context.Queue(), context.Queue()
        context.Process(target=serve, args=(jobs, answers), daemon=True).start()
        def ask(job, config):
            global CONFIG
            CONFIG = config
            jobs.put(job)
            return answers.get()
    """)
    for first, second in [("FAST", "SLOW"), ("1", "2")]:
        seen = kernel.value(f"[ask(Fit(), {first}), ask(Fit(), {first}), ask(Score(), {second}), ask(Fit(), {first})]")
        assert seen == kernel.value(f"[{first}, {first}, {second}, {first}]")

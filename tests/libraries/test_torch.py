import random

import pytest

from tests.libraries.adapters.work import METHODS
from tests.libraries.notebooks import needs

pytestmark = needs("torch")


@pytest.fixture(scope="module")
def kernel(shared_kernel):
    shared_kernel.run("""
        import os
        from collections import namedtuple
        import torch
        from torch.utils.data import DataLoader, Dataset, IterableDataset

        def load(dataset, **options):
            return list(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn", **options))
    """)
    return shared_kernel


def test_dataset_collate_and_init_functions_with_closures(kernel):
    kernel.portable("""
        Batch = namedtuple("Batch", "values worker pid")
        WEIGHTS = torch.arange(4.0)

        class Weighted(Dataset):
            def __init__(self, offset):
                def shift(x):
                    return x + offset

                self.steps = [shift, lambda x: x * GAIN]

            def __len__(self):
                return len(WEIGHTS)

            def __getitem__(self, index):
                return self.steps[1](self.steps[0](WEIGHTS[index]))

        def greet(worker_id):
            global WORKER
            WORKER = f"worker {worker_id}"

        def collate(samples):
            return Batch(torch.stack(samples), WORKER, os.getpid())
    """)
    kernel.run("GAIN, WORKER = 10, 'kernel'")
    kernel.run("(batch,) = load(Weighted(1), batch_size=4, collate_fn=collate, worker_init_fn=greet)")
    seen = kernel.value("(batch.values.tolist(), batch.worker, batch.pid != os.getpid(), type(batch) is Batch)")
    assert seen == ([10, 20, 30, 40], "worker 0", True, True)


def test_a_generator_in_a_dataset_is_named(kernel):
    kernel.portable("""
        class Streams(IterableDataset):
            def __init__(self):
                self.sources = {"train": (n for n in range(3))}

            def __iter__(self):
                return self.sources["train"]
    """)
    result = kernel.attempt("load(Streams())")
    (warning,) = result.warnings
    assert warning["path"].startswith("dataset") and warning["path"].endswith('.sources["train"]')
    assert result.error


@pytest.mark.parametrize(
    ("call", "start"),
    [
        ("load(Plain())", "dataset"),
        ("load([1], collate_fn=plain)", "collate_fn"),
        ("load([1], worker_init_fn=plain)", "worker_init_fn"),
    ],
)
def test_unmarked_code_is_an_error_not_a_hang(kernel, call, start):
    kernel.run("""
        class Plain(Dataset):
            def __init__(self):
                self.rows = bytes(1_000_000)

            def __len__(self):
                return 1

        def plain(value):
            return value
    """)
    result = kernel.attempt(call)
    assert result.error.startswith("ParallelCallError")
    assert result.warnings[0]["path"].startswith(start)


@pytest.mark.parametrize("method", [pytest.param("spawn", marks=pytest.mark.slow), *({"fork"} & set(METHODS))])
def test_a_batch_that_cannot_come_back_is_an_error_not_a_hang(kernel, method):
    kernel.portable("def lazily(rows):\n    return (row for row in rows)")
    call = f"list(DataLoader([1], collate_fn=lazily, num_workers=1, multiprocessing_context={method!r}))"
    result = kernel.attempt(call, timeout=90)
    (warning,) = result.warnings
    assert warning["code"] == "NB201" and "generator" in warning["notes"][0]
    assert result.error.startswith("TypeError")


def test_forked_workers_need_no_marker(kernel):
    kernel.run("""
        if "fork" in torch.multiprocessing.get_all_start_methods():
            loader = DataLoader([1, 2], num_workers=1, multiprocessing_context="fork", collate_fn=lambda rows: -rows[0])
            assert list(loader) == [-1, -2]
    """)


@pytest.mark.parametrize("method", [pytest.param("spawn", marks=pytest.mark.slow), *({"fork"} & set(METHODS))])
def test_persistent_workers_get_what_has_changed_and_go_on_running(kernel, method):
    kernel.portable("def level(rows):\n    return LEVEL + int(TABLE.sum()), os.getpid()")
    kernel.run(f"""
        LEVEL, TABLE = 1, torch.zeros(100_000)
        options = dict(num_workers=1, multiprocessing_context={method!r}, persistent_workers=True)
        loader = DataLoader([0], collate_fn=level, **options)
        epochs = [*loader, *loader]
        LEVEL = 2
        epochs += [*loader, *loader]
        del loader
    """)
    levels, pids = zip(*kernel.value("epochs"), strict=True)
    assert levels == (1, 1, 2, 2)
    assert len(set(pids)) == 1


@pytest.mark.parametrize("method", METHODS)
def test_a_change_between_epochs_does_not_start_a_persistent_workers_state_over(kernel, method):
    kernel.portable("""
        import random
        SETTINGS, SEEN = {"epoch": 0}, []
        def seed(number): random.seed(number)
        class Draws:
            def __len__(self): return 1
            def __getitem__(self, index):
                SEEN.append(index)
                return [SETTINGS["epoch"], len(SEEN), random.random()]
    """)
    kernel.run(f"""
        options = dict(num_workers=1, worker_init_fn=seed, multiprocessing_context={method!r}, persistent_workers=True)
        loader = DataLoader(Draws(), None, **options)
        epochs = [row for SETTINGS["epoch"] in range(3) for row in loader]
        del loader
    """)
    generator = random.Random(0)
    assert kernel.value("epochs") == [[epoch, epoch + 1, generator.random()] for epoch in range(3)]


@pytest.mark.skipif("fork" not in METHODS, reason="needs fork")
def test_persistent_workers_keep_the_generator_that_their_init_function_made(kernel):
    kernel.portable("""
        import random
        rng = random.Random(0)
        def seed(number):
            global rng
            rng = random.Random(100 + number)
        class Draws:
            def __len__(self): return 2
            def __getitem__(self, index): return rng.random()
    """)
    kernel.run("""
        loader = DataLoader(
            Draws(), None, num_workers=1, worker_init_fn=seed, persistent_workers=True, multiprocessing_context="spawn"
        )
        draws = [draw for _ in range(3) if rng.random() for draw in loader]
        del loader
    """)
    assert kernel.value("len(set(draws))") == 6


def test_unmarked_persistent_workers_that_are_stale_are_warned_about(kernel):
    kernel.run("""
        DEPTH = 1
        options = dict(num_workers=1, multiprocessing_context="fork", persistent_workers=True)
        loader = DataLoader([0], collate_fn=lambda rows: DEPTH, **options)
        assert [*loader, *loader] == [1, 1]
    """)
    (warning,) = kernel.attempt("DEPTH = 2\nlist(loader)\ndel loader").warnings
    assert warning["code"] == "NB301" and "DEPTH" in warning["message"]


@pytest.mark.slow
def test_spawn_shares_tensors_with_a_portable_function(kernel):
    kernel.portable("""
        def fill(rank, results):
            results[rank] = BASE + rank
            TOUCHED[rank] = 1
    """)
    kernel.run("""
        BASE, results, TOUCHED = 5, torch.zeros(2).share_memory_(), torch.zeros(2).share_memory_()
        torch.multiprocessing.spawn(fill, args=(results,), nprocs=2)
    """)
    assert kernel.value("(results.tolist(), TOUCHED.tolist())") == ([5, 6], [1, 1])

    kernel.run("def unmarked(rank): pass")
    result = kernel.attempt("torch.multiprocessing.spawn(unmarked)")
    assert result.error and "unmarked" in result.warnings[0]["message"]


def test_safe_globals_allow_a_class_before_and_after_an_edit(kernel):
    cell = "class Config:\n    rate = {}\nclass Other: pass"
    loads = """
        with torch.serialization.safe_globals([Config]):
            for name in ("unmarked", "marked"):
                assert type(torch.load(f"{name}.pt")["config"]) is Config
    """
    kernel.run(cell.format(1) + "\ntorch.save({'config': Config(), 'weights': torch.ones(2)}, 'unmarked.pt')")
    kernel.portable(cell.format(1))
    kernel.run("torch.save({'config': Config(), 'module': Config.__module__}, 'marked.pt')")
    kernel.run("torch.save(Config.__module__, 'name.pt')\nassert torch.load('name.pt') == '__main__'")
    kernel.run(loads)
    kernel.portable(cell.format(2))
    kernel.run(loads)
    refused = kernel.attempt("with torch.serialization.safe_globals([Other]): torch.load('marked.pt')")
    assert refused.error.startswith("UnpicklingError")

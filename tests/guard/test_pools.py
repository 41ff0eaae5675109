"""What the guard remembers of a pool's workers."""

from nbsafe.guard.workers.pools import PoolState


def test_a_worker_that_starts_while_the_others_are_asked_is_remembered():
    """A pool's own thread replaces a worker at any moment, even while the cell's thread checks a call."""
    pool, replacements = PoolState(), [lambda: False]

    def has_ended():
        if replacements:
            pool.add_worker(replacements.pop())
        return True

    pool.add_worker(has_ended)
    pool.oldest()
    assert [ask() for group in pool.groups for ask in group.has_ended] == [False]

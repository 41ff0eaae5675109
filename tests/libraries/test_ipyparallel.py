"""What portable cells add to ipyparallel. differential.txt shows that they take nothing away."""

import pytest

from tests.libraries.notebooks import needs

pytestmark = [needs("ipyparallel"), pytest.mark.slow, pytest.mark.differential]


@pytest.fixture(scope="module")
def engines(shared_kernel):
    shared_kernel.run("""
        import ipyparallel as ipp
        cluster = ipp.Cluster(n=2, controller_ip="127.0.0.1", controller_location="127.0.0.1", log_level=40)
        view = cluster.start_and_connect_sync()[:]
        view.block = True
        view.scatter("data", [0.0, 1.0, 2.0, 3.0])
    """)
    yield shared_kernel
    shared_kernel.run("cluster.stop_cluster_sync()")


@needs("numba")
def test_a_jitclass_and_its_instances_reach_the_engines_and_follow_an_edit(engines):
    for factor in 2, 3:
        engines.portable(f"""
            import numba

            @numba.experimental.jitclass([("size", numba.float64)])
            class Box:
                def __init__(self, size):
                    self.size = size

                def scaled(self):
                    return {factor} * self.size
        """)
        assert engines.value("view.apply(lambda box: box.scaled(), Box(5))") == [5 * factor] * 2
        engines.run("view.push({'Box': Box})")
        assert engines.value("[box.scaled() for box in view.apply(lambda: Box(sum(data)))]") == [factor, 5 * factor]


@needs("numba")
def test_a_gufunc_works_on_each_engines_part(engines):
    engines.portable("""
        import numba

        @numba.guvectorize("(float64[:], float64[:])", "(n)->(n)")
        def running(values, out):
            out[:] = values.cumsum()
    """)
    assert engines.value("view.apply(lambda f: f(data).tolist(), running)") == [[0, 1], [2, 5]]


@pytest.mark.parametrize(
    "source",
    [
        "import dataclasses\n@dataclasses.dataclass\nclass Point:\n    x: int",
        "class Point:\n    __slots__ = ('x',)\n    def __init__(self, x): self.x = x",
        "class Point:\n    def __init__(self, x):\n        super().__init__()\n        self.x = x",
    ],
    ids=["dataclass", "slots", "super"],
)
def test_a_class_that_ipyparallel_cannot_send_goes_whole(engines, source):
    engines.portable(source)
    assert engines.value("view.apply(lambda point: point.x, Point(1))") == [1, 1]
    engines.run("view.push({'Point': Point})")
    assert engines.value("view.apply(lambda point: type(point) is Point, Point(1))") == [True, True]
    assert engines.value("[(type(each) is Point, each.x) for each in view.apply(lambda: Point(data[0]))]") == [
        (True, 0),
        (True, 2),
    ]

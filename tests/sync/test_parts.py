import threading
from types import SimpleNamespace

import pytest

from skerry.store.rounds import Part
from skerry.sync.parts import for_parts


@pytest.mark.parametrize(
    ("sizes", "waves"),
    [([10] * 5, [[0, 1], [2, 3], [4]]), ([35, 10, 10, 10, 10, 9], [[0], [1, 2, 3], [4, 5]])],
)
def test_parts_are_worked_on_together_within_the_size_of_the_largest(sizes, waves, monkeypatch):
    monkeypatch.setattr("skerry.sync.parts.PART_VALUES", 10)
    info = SimpleNamespace(parts=[Part(role="actor", fragment=0, shapes={"a": [size]}) for size in sizes])
    meetings, begun = {}, set()
    for wave in waves:
        meetings |= dict.fromkeys(wave, threading.Barrier(len(wave), timeout=30))

    def work(part):
        begun.add(part)
        meetings[part].wait()
        return max(begun)

    assert for_parts(info, range(len(sizes)), work) == {part: wave[-1] for wave in waves for part in wave}

from contextlib import ExitStack, closing
from itertools import count

import pytest
from islanders import Sea

from skerry.storage.location import Location


@pytest.fixture
def sea(tmp_path, monkeypatch):
    monkeypatch.setattr("skerry.sync.parts.PART_VALUES", 600)
    numbers = count()
    with ExitStack() as stack:

        def make(root=None, **settings):
            return stack.enter_context(
                closing(Sea(root or Location(tmp_path / str(next(numbers))), **settings))
            )

        yield make

from itertools import count

import pytest
from islanders import Sea

from skerry.storage.location import Location


@pytest.fixture
def sea(request, tmp_path, monkeypatch):
    monkeypatch.setattr("skerry.sync.parts.PART_VALUES", 600)
    numbers = count()

    def make(root=None, **settings):
        made = Sea(root or Location(tmp_path / str(next(numbers))), **settings)
        request.node.addfinalizer(made.close)  # before its bucket goes
        return made

    return make

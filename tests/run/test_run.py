import json
from pathlib import Path

import pytest

from skerry.config.load import load_config
from skerry.errors import UserError
from skerry.run.attempt import open_run

FAILING = """
from skerry.algorithms.grpo import Grpo

class Failing(Grpo):
    calls = 0

    def checkpoint_state(self):
        self.calls += 1
        return {"inverse": 1 / (2 - self.calls)}
"""


def test_an_algorithm_that_fails_to_give_its_state_leaves_a_checkpoint_of_one_step(project):
    Path("own.py").write_text(FAILING)
    settings = ["reward_workers=0", "envs.0.algorithm={type = 'custom', import_path = 'own.py:Failing'}"]
    with (
        pytest.raises(UserError, match="ZeroDivisionError"),
        open_run(load_config("config.toml", settings), None, None, print) as run,
    ):
        run.runtime.wait(run.connect())
        for step in (1, 2):
            run.begin_step()
            run.runtime.wait(run.rollouts.generate("letters", run.engine))
            run.rollouts.filter()
            run.runtime.wait(run.train(step))
            run.runtime.wait(run.publish())
    assert run.store.checkpoints.steps() == [1]
    assert json.loads((run.store.checkpoints.folder(1) / "trainer.json").read_bytes())["version"] == 1

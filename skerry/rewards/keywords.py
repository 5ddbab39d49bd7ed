"""The keywords that a reward function is called with."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from skerry.config.schema import RewardConfig
from skerry.data.columns import column_key
from skerry.data.task_set import TaskSet
from skerry.episodes import Episode, Messages, Task
from skerry.errors import UserError
from skerry.rewards.calling import Signature

_TRL_KEYWORDS = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}
_ON_REQUEST = {"truncated", "rendered_prompts", "agents"}  # only for functions that name them


@dataclass(frozen=True)
class Context:
    """What the episodes of one call have in common."""

    task: Task
    rendered_prompt: str
    steps_done: int
    max_steps: int


class Keywords:
    """Binds a function's parameters to the columns of a task set, and refuses what cannot be bound."""

    def __init__(self, config: RewardConfig, signature: Signature, tasks: TaskSet) -> None:
        self._config, self._signature = config, signature
        self._columns: dict[str, str] = {}  # keyword to column key
        reward = f"reward {config.name!r}"
        if signature.takes_any:
            for key, spelling in tasks.columns.items():
                if key != "prompt":
                    self._columns |= {key: key, spelling: key}
        for keyword in signature.named:
            supplied = keyword in {*_TRL_KEYWORDS, *_ON_REQUEST, *config.args, *config.columns}
            if column_key(keyword) in tasks.columns:
                self._columns[keyword] = column_key(keyword)
            elif keyword in signature.required and not supplied:
                if keyword == "pattern":
                    raise UserError(f"{reward} needs args = {{ pattern = '...' }}")
                tasks.require_column(keyword, reward)
        for keyword, column in config.columns.items():
            self._columns[keyword] = tasks.require_column(column, reward)
        for keyword in _TRL_KEYWORDS:
            self._columns.pop(keyword, None)
        built_in = ":" not in config.function
        for keyword in [*config.args, *config.columns]:
            if keyword not in signature.named and (built_in or not signature.takes_any):
                raise UserError(f"{reward} takes no keyword {keyword!r}")
        if config.function == "remote_grader":  # a row must not be able to redirect the key
            self._columns = {k: v for k, v in self._columns.items() if k not in signature.named}
        if built_in and "answer" in signature.required and "answer" not in config.args:
            tasks.require_values(self._columns["answer"], reward)
        for keyword in signature.required if config.judge else ():
            if keyword in self._columns:
                tasks.require_values(self._columns[keyword], reward)

    def build(self, context: Context, episodes: Sequence[Episode]) -> dict[str, Any]:
        task, count = context.task, len(episodes)

        def completion(episode: Episode) -> str | Messages:
            if episode.opening is not None:
                return episode.messages
            return (
                episode.text
                if isinstance(task.prompt, str)
                else [{"role": "assistant", "content": episode.text}]
            )

        values: dict[str, Any] = {
            "prompts": [task.prompt if e.opening is None else e.opening for e in episodes],
            "completions": list(map(completion, episodes)),
            "completion_ids": [episode.sampled_ids for episode in episodes],
            "agents": [episode.agent for episode in episodes],
            "trainer_state": SimpleNamespace(global_step=context.steps_done, max_steps=context.max_steps),
            "truncated": [episode.truncated for episode in episodes],
            "rendered_prompts": [context.rendered_prompt] * count,
        }
        signature = self._signature
        accepted = {
            keyword: value
            for keyword, value in values.items()
            if keyword in signature.named or (signature.takes_any and keyword not in _ON_REQUEST)
        }
        columns = {keyword: [task.columns.get(key)] * count for keyword, key in self._columns.items()}
        return accepted | columns | self._config.args

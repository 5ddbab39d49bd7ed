"""Rows from other libraries' tasks: reasoning-gym's generators and verifiers' tasksets."""

import importlib
import json
import sys
from difflib import get_close_matches
from itertools import islice
from types import ModuleType
from typing import Any

from skerry.config.sources import GymData, TasksetData
from skerry.errors import UserError, describe
from skerry.hashing import derive_seed, digest
from skerry.user_code import import_object, source_file, source_hash


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{module} cannot be imported ({describe(error)}); install skerry's `{extra}` extra"
        ) from None


def gym_rows(source: GymData, split: str) -> list[dict[str, Any]]:
    gym, name = import_extra("reasoning_gym", "reasoning-gym"), source.reasoning_gym
    if name not in (known := gym.factory.DATASETS):
        nearest = ", ".join(get_close_matches(name, known, cutoff=0))
        raise UserError(f"reasoning-gym has no task {name!r}; the nearest are {nearest}")
    # Item i is drawn from seed + i, so neighbouring seeds would give the same items.
    seed = derive_seed("reasoning-gym", split, source.seed) % 2**31
    settings = source.args | {"name": name, "size": source.size, "seed": seed}
    try:
        entries = list(gym.create_dataset(**settings))
    except Exception as error:
        raise UserError(f"reasoning-gym cannot make {name!r} with these args ({describe(error)})") from error
    generator = json.dumps(settings, sort_keys=True)
    return [
        {"prompt": e["question"], "answer": e["answer"], "entry": e, "generator": generator} for e in entries
    ]


def taskset_table(source: TasksetData) -> dict[str, Any]:
    """The taskset as verifiers configures it. It imports one by name, so a file's folder joins the path."""
    name = source.taskset
    if ":" in name:
        import_object(name)  # for its messages
        name = name.rpartition(":")[0]
    if file := source_file(source.taskset):
        module = file.parent if file.stem == "__init__" else file
        sys.path += [str(module.parent)] * (str(module.parent) not in sys.path)
        name = module.stem
    return source.args | {"id": name}


def taskset_rows(source: TasksetData) -> list[dict[str, Any]]:
    """Each row holds verifiers' own task object. Its prompt is only for showing and measuring."""
    import_extra("verifiers.v1", "verifiers")
    from verifiers.v1.utils.loaders import load_taskset, taskset_config_type

    table = taskset_table(source)
    try:
        taskset = load_taskset(taskset_config_type(table["id"]).model_validate(table))
        if not (taskset.bounded or source.size):
            raise ValueError("it has no end, so it needs a `size`")
        tasks = list(islice(taskset, source.start, source.size and source.start + source.size))
    except Exception as error:
        raise UserError(f"the taskset {source.taskset} cannot be loaded ({describe(error)})") from error
    code = digest(
        "taskset", [source.args, source_hash(source.taskset) if ":" in source.taskset else table["id"]]
    )
    return [
        {"prompt": task.data.prompt_text.strip() or f"(task {task.data.idx})", "task": HeldTask(task, code)}
        for task in tasks
    ]


class HeldTask:
    """A verifiers task in a row. Its repr enters the fingerprint, and only its data reaches a reward."""

    def __init__(self, task: Any, code: str) -> None:
        self.task, self._code = task, code

    def __repr__(self) -> str:
        return f"task {self.task.hash} of {self._code}"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.task.data.model_dump(mode="json"),)

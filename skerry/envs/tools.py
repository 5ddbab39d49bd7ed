"""Plain Python functions and methods as an environment."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from skerry.envs.interface import Step, call_reset
from skerry.episodes import Message, Messages, Task
from skerry.errors import UserError, describe
from skerry.model.tool_formats import Call, Schema
from skerry.user_code import import_object

_HOOKS = ("reset", "reward", "close")  # methods that the model cannot call


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    """A function's signature: as the model is shown it, and as a check of the model's arguments."""

    def __init__(self, name: str, function: Callable[..., Any], takes_self: bool = False) -> None:
        parameters = list(inspect.signature(function).parameters.values())[takes_self:]
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._positional = [p for p in named if p.kind is p.POSITIONAL_ONLY]
        try:
            hints = get_type_hints(function, include_extras=True) if inspect.isroutine(function) else {}
            # Under an alias, since pydantic keeps names such as `json` and `_x` for itself.
            fields: dict[str, Any] = {
                f"p{n}": (
                    hints.get(p.name, Any),
                    Field(... if p.default is p.empty else p.default, alias=p.name),
                )
                for n, p in enumerate(named)
            }
            settings = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
            self._model: type[BaseModel] = create_model(name, __config__=settings, **fields)
            schema = self._model.model_json_schema(schema_generator=_WithoutTitles)
        except Exception as error:
            raise UserError(
                f"the parameters of tool {name!r} cannot be given as JSON ({describe(error)})"
            ) from error
        shown = {key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema}
        about = {"name": name, "description": inspect.getdoc(function) or "", "parameters": shown}
        self.schema: Schema = {"type": "function", "function": about}

    def call(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        try:
            checked = self._model.model_validate(arguments)
        except ValidationError as error:
            problems = [f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in error.errors()]
            raise TypeError("; ".join(problems)) from None
        values = {str(self._model.model_fields[key].alias): value for key, value in checked}
        return function(*[values.pop(parameter.name) for parameter in self._positional], **values)


class Toolbox:
    def __init__(self, references: Sequence[str]) -> None:
        self.owners = [_import(reference) for reference in references]
        self.tools: dict[str, tuple[Tool, int]] = {}  # each with the number of its owner
        for number, (reference, owner) in enumerate(zip(references, self.owners, strict=True)):
            for name, tool in _tools_of(reference, owner).items():
                if name in self.tools:
                    raise UserError(f"two tools are named {name!r}")
                self.tools[name] = tool, number

    @property
    def schemas(self) -> list[Schema]:
        return [tool.schema for tool, _ in self.tools.values()]

    @property
    def gives_reward(self) -> bool:
        return any(isinstance(owner, type) and hasattr(owner, "reward") for owner in self.owners)


class ToolEnvironment:
    """Answers calls until the model makes none."""

    def __init__(self, toolbox: Toolbox, settle: Callable[[Any], Any]) -> None:
        self._toolbox, self._settle = toolbox, settle
        self._objects: dict[int, Any] = {}
        self._paid = 0.0

    def reset(self, task: Task, seed: int) -> str | Messages:
        for number, owner in enumerate(self._toolbox.owners):
            if isinstance(owner, type):
                self._objects[number] = made = owner()
                if hasattr(made, "reset"):
                    self._settle(call_reset(made, task, seed))
        return task.prompt

    def step(self, message: Message) -> Step:
        replies = [self._answer(call["function"]) for call in message.get("tool_calls", ())]
        replies += complaints(message)
        # An episode may end after any step, so each pays what the objects' reward has gained.
        rewards = [self._settle(made.reward()) for made in self._objects.values() if hasattr(made, "reward")]
        gain, self._paid = sum(rewards) - self._paid, sum(rewards)
        return Step(replies, gain if rewards else None, done=not replies)

    def close(self) -> None:
        if self._objects:
            _, made = self._objects.popitem()
            try:
                self._settle(made.close() if hasattr(made, "close") else None)
            finally:
                self.close()

    def _answer(self, call: Call) -> Message:
        name, tools = call["name"], self._toolbox.tools
        if name not in tools:
            return no_such_tool(name, list(tools))
        tool, number = tools[name]
        function = (
            getattr(self._objects[number], name) if number in self._objects else self._toolbox.owners[number]
        )
        try:
            result = self._settle(tool.call(function, call["arguments"]))
            is_json = isinstance(result, dict | list)
            return tool_reply(
                name, json.dumps(result, ensure_ascii=False, default=str) if is_json else str(result)
            )
        except (Exception, SystemExit) as error:
            return tool_reply(name, f"Error: {describe(error)}")


def tool_reply(name: str, content: str) -> Message:
    return {"role": "tool", "name": name, "content": content}


def no_such_tool(name: str, known: Sequence[str]) -> Message:
    return tool_reply(name, f"Error: there is no tool {name[:60]!r}. The tools are: {', '.join(known)}")


def complaints(message: Message) -> Messages:
    return [tool_reply("", f"Error: {problem}") for problem in message.get("malformed_calls", ())]


def _import(reference: str) -> Any:
    if not callable(owner := import_object(reference)):
        raise UserError(f"the tool {reference} is neither a function nor a class")
    return owner


def _tools_of(reference: str, owner: Any) -> dict[str, Tool]:
    if not isinstance(owner, type):
        name = reference.rpartition(":")[2].rpartition(".")[2]
        return {name: Tool(name, owner)}
    tools = {
        name: Tool(name, method, inspect.isfunction(inspect.getattr_static(owner, name)))
        for name, method in inspect.getmembers(owner, inspect.isroutine)
        if not name.startswith("_") and name not in _HOOKS
    }
    if not tools:
        raise UserError(f"{reference} has no public method to serve as a tool")
    try:
        inspect.signature(owner).bind()
    except TypeError as error:
        raise UserError(f"{reference} is made for each episode, without arguments ({error})") from None
    return tools

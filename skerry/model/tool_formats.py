"""The ways in which models write tool calls, and finding out which one a chat template teaches."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from skerry.episodes import Message, Messages, split_reasoning
from skerry.errors import UserError

Schema = dict[str, Any]  # a tool in OpenAI's form
Call = dict[str, Any]  # its `name` and `arguments`

TAGS = ("<tool_call>", "</tool_call>")


class ToolFormat:
    """Hermes' layout, which the others depart from: any text, then each call between tags."""

    example: str
    _CALL = re.compile(r"<tool_call>(?P<body>.*?)(?:(?P<end></tool_call>)|\Z)", re.DOTALL)

    def read(self, text: str, tools: Sequence[Schema]) -> Message:
        """An assistant's message. A call that cannot be read stays in its text, and is listed as well."""
        calls, problems = [], []

        def take(match: re.Match[str]) -> str:
            try:
                if match["end"] is None:
                    raise ValueError("it is not closed")
                call = self._read_call(match["body"].strip(), tools)
                json.dumps(call, ensure_ascii=False, allow_nan=False).encode()  # it must survive being stored
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", None) or getattr(error, "reason", None) or error
                problems.append(f"the call cannot be read ({reason}). Write it like {self.example}")
                return match[0]
            calls.append({"type": "function", "function": call})
            return ""

        before, said, after = split_reasoning(text)  # a call that is only thought about is not made
        content = before + self._CALL.sub(take, said) + after
        message: Message = {"role": "assistant", "content": content.strip() if calls else content}
        return message | {k: v for k, v in [("tool_calls", calls), ("malformed_calls", problems)] if v}

    def write(self, message: Message) -> str:
        """The text in which the model would have said an assistant's message."""
        calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
        written = [self._write_call(call["name"], _arguments(call.get("arguments"))) for call in calls]
        return "\n".join(filter(None, [message.get("content"), *written]))

    def _read_call(self, body: str, tools: Sequence[Schema]) -> Call:
        call = json.loads(body)
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise ValueError("it has no name")
        return {"name": call["name"], "arguments": _arguments(call.get("arguments", call.get("parameters")))}

    def _write_call(self, name: str, arguments: dict[str, Any]) -> str:
        raise NotImplementedError


class Hermes(ToolFormat):
    """Also Qwen2.5's and Qwen3's."""

    example = '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'

    def _write_call(self, name: str, arguments: dict[str, Any]) -> str:
        return f"<tool_call>\n{_json({'name': name, 'arguments': arguments})}\n</tool_call>"


class Llama(ToolFormat):
    """Llama 3.1 to 3.3: the whole message is one call."""

    example = '{"name": NAME, "parameters": {...}}'
    _CALL = re.compile(
        r'\A\s*(?=\{.*?"(?:parameters|arguments)"|\{\s*"name")(?P<body>.*)(?P<end>\Z)', re.DOTALL
    )

    def read(self, text: str, tools: Sequence[Schema]) -> Message:
        """An answer in JSON may have a `name` too."""
        offered = (json.dumps(tool["function"]["name"]) for tool in tools)
        is_call = any(word in text for word in ('"parameters"', '"arguments"', *offered))
        return super().read(text, tools) if is_call else {"role": "assistant", "content": text}

    def _write_call(self, name: str, arguments: dict[str, Any]) -> str:
        return _json({"name": name, "parameters": arguments})


class QwenXml(ToolFormat):
    """Qwen3-Coder's and Qwen3.5's. Values carry no quotes, so only the schema tells text from JSON."""

    example = "<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>"

    def _read_call(self, body: str, tools: Sequence[Schema]) -> Call:
        if not (call := re.fullmatch(r"<function=([^>\n]+)>(.*)</function>", body, re.DOTALL)):
            raise ValueError("it names no function")
        if call[2].count("<parameter=") > call[2].count("</parameter>"):
            raise ValueError("a parameter is not closed")
        tool: Schema = next((t["function"] for t in tools if t["function"]["name"] == call[1]), {})
        known, arguments = tool.get("parameters", {}).get("properties", {}), {}
        for key, value in re.findall(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", call[2], re.DOTALL):
            schema = known.get(key, {})
            arguments[key] = value
            if all(option.get("type") != "string" for option in schema.get("anyOf", [schema])):
                with suppress(ValueError):
                    arguments[key] = json.loads(value)
        return {"name": call[1], "arguments": arguments}

    def _write_call(self, name: str, arguments: dict[str, Any]) -> str:
        values = {key: value if isinstance(value, str) else _json(value) for key, value in arguments.items()}
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def format_of(render: Callable[[Messages, Sequence[Schema]], str]) -> ToolFormat | None:
    """The format in which a template writes a call. None if it shows the model no tools."""
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "-"}}}
    tool = {
        "type": "function",
        "function": {"name": "probe_tool", "description": "-", "parameters": parameters},
    }
    call = {
        "id": "a" * 9,
        "type": "function",
        "function": {"name": "probe_tool", "arguments": {"key": "value"}},
    }
    messages: Messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "probe_tool", "tool_call_id": call["id"], "content": "Done"},
    ]
    with suppress(ValueError):
        if "probe_tool" not in render(messages[:1], [tool]):
            return None
        text = "".join(render(messages, [tool]).split())
        for known in (Hermes(), QwenXml(), Llama()):
            if "".join(known.write(messages[1]).split()) in text:
                return known
    raise UserError(
        "the chat template writes tool calls in a format other than Hermes', Qwen's and Llama 3's; "
        'to use Hermes\' anyway, set renderer_config.tool_format = "hermes"'
    )


def written_out(messages: Messages, tools: Sequence[Schema]) -> Messages:
    """For a template without tools: the tools, the calls and their results as the text of plain messages."""
    offer = "\n".join(
        [
            "You can call these tools:\n<tools>",
            *(_json(tool["function"]) for tool in tools),
            "</tools>\nTo call one, write:",
            '<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>',
        ]
    )
    has_system = messages[0]["role"] == "system"
    plain = [{"role": "system", "content": f"{messages[0]['content']}\n\n{offer}" if has_system else offer}]
    for are_results, run in groupby(messages[has_system:], key=lambda message: message["role"] == "tool"):
        if are_results:
            results = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in run]
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += [{"role": message["role"], "content": Hermes().write(message)} for message in run]
    return plain


def _arguments(value: Any) -> dict[str, Any]:
    """OpenAI's API has them as JSON text, and models that were trained on it do too."""
    value = json.loads(value) if isinstance(value, str) else {} if value is None else value
    if not isinstance(value, dict):
        raise ValueError("its arguments are not an object")
    return value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

"""Prompts to token ids and back."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Any, Self

from skerry.config.env import RendererConfig
from skerry.episodes import Completion, Messages, as_messages
from skerry.errors import UserError, describe
from skerry.model.marked_text import MarkedText
from skerry.model.source import ModelSource
from skerry.model.tool_formats import TAGS, Hermes, Schema, ToolFormat, format_of, written_out


class Renderer:
    """Only the chat template makes special tokens. Text that spells one stays text."""

    def __init__(self, model: ModelSource, config: RendererConfig, system_prompt: str | None) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        self._model = model
        self._config = config
        self._system_prompt = system_prompt
        self._own_template = config.chat_template if isinstance(config.chat_template, str) else None
        if self._own_template is not None and "messages" not in self._own_template:
            raise UserError(
                "renderer_config.chat_template must be true, false or the text of a Jinja template"
            )
        self._is_chat = bool(self._own_template or (config.chat_template and tokenizer.chat_template))
        self.marked = MarkedText(tokenizer)
        self.stop_ids = model.stop_ids
        self.tools: list[Schema] = []

    def for_turns(self, tools: Sequence[Schema] = ()) -> Self:
        """A renderer of conversations, whose prompts offer these tools."""
        if not self._is_chat:
            raise UserError("several turns need a chat template; give one as renderer_config.chat_template")
        if tools:
            _ = self.tool_format  # an unknown format fails now, not in the first episode
        renderer = copy(self)
        renderer.tools = list(tools)
        return renderer

    @property
    def tool_format(self) -> ToolFormat:
        return self._own_tool_format or Hermes()

    def spells_special_token(self, prompt: str | Messages) -> bool:
        return self.marked.hide(prompt) != prompt

    def messages(self, prompt: str | Messages, preface: str | None = None) -> Messages:
        """The prompt as a conversation, with `preface` added to its system message."""
        messages = as_messages(prompt)
        has_system = messages[0]["role"] == "system"
        system = messages[0] if has_system else {"role": "system", "content": self._system_prompt}
        content = "\n\n".join(filter(None, [system["content"], preface]))
        return [system | {"content": content}, *messages[has_system:]] if content else messages

    def render(self, prompt: str | Messages, preface: str | None = None) -> str:
        """The prompt as the model sees it. Raises ValueError for one that the template cannot take."""
        if self._is_chat:
            return self._apply_template(self.messages(prompt, preface), self.tools)
        if not isinstance(prompt, str):
            raise ValueError("the prompt is a list of messages, but there is no chat template to render it")
        return "\n\n".join(message["content"] for message in self.messages(prompt, preface))

    def encode(self, prompt: str | Messages, preface: str | None = None) -> tuple[int, ...]:
        if not self._is_chat:
            ids = self._tokenize(
                self.render(prompt, preface), add_special_tokens=True, split_special_tokens=True
            )
            # Some tokenizers also close a text, and then nothing would follow it.
            return tuple(ids[:-1] if len(ids) > 1 and ids[-1] == self._tokenizer.eos_token_id else ids)
        messages = self.messages(prompt, preface)
        if self.spells_special_token([*messages, *self.tools]):
            return tuple(self.marked.encode(self.render_marked(self.marked.hide(messages)))[0])
        return tuple(self._tokenize(self._apply_template(messages, self.tools), add_special_tokens=False))

    def render_marked(self, messages: Messages) -> str:
        """Marked text, from messages that are marked text themselves."""
        return self._apply_template(messages, self.marked.hide(self.tools))

    def encode_reply(self, text: str, closed: bool) -> list[int]:
        """A completion that the policy did not sample. A closed one ends as the template ends a reply."""
        ids = self._tokenize(text, add_special_tokens=False, split_special_tokens=True)
        return ids + self._end_of_reply if closed else ids

    def decode(self, completion: Completion) -> str:
        """A padded output layer can sample ids that the tokenizer lacks. They have no text."""
        spoken = completion.ids if completion.truncated else completion.ids[:-1]
        known = [token for token in spoken if token < self._model.known_ids]
        if self.tools:  # some tokenizers count the tags of a call as special
            special = self.marked.special_ids
            silent = {token for spelling, token in special.items() if spelling not in TAGS}
            known = [token for token in known if token not in silent]
        return self._tokenizer.decode(
            known, skip_special_tokens=not self.tools, clean_up_tokenization_spaces=False
        )

    @cached_property
    def _own_tool_format(self) -> ToolFormat | None:
        return format_of(self._run_template) if self._config.tool_format == "auto" else None

    @cached_property
    def _end_of_reply(self) -> list[int]:
        after = []
        if self._is_chat:
            text = self._apply_template(
                [*self.messages("Hello"), {"role": "assistant", "content": "Farewell"}]
            )
            after = self._tokenize(text.rpartition("Farewell")[2], add_special_tokens=False)
        candidates = [*after, self._tokenizer.eos_token_id, *sorted(self._model.stop_ids)]
        return [token for token in candidates if token in self._model.stop_ids][:1]

    def _apply_template(self, messages: Messages, tools: Sequence[Schema] = ()) -> str:
        if tools and not self._own_tool_format:
            return self._run_template(written_out(messages, tools))
        return self._run_template(messages, tools)

    def _run_template(self, messages: Messages, tools: Sequence[Schema] = ()) -> str:
        keywords: dict[str, Any] = self._config.template_kwargs | ({"tools": list(tools)} if tools else {})
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._own_template,
                tokenize=False,
                add_generation_prompt=True,
                **keywords,
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise ValueError(f"the chat template cannot render the prompt ({describe(error)})") from error
        if not text:
            raise ValueError("the chat template renders the prompt as nothing")
        return text

    def _tokenize(self, text: str, **options: bool) -> list[int]:
        return self._tokenizer.encode(text, verbose=False, **options)

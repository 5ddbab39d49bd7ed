"""Prompts to token ids and back."""

import re
from functools import cached_property

from skerry.config.schema import RendererConfig
from skerry.episodes import Completion, Messages
from skerry.errors import UserError, describe
from skerry.model.source import ModelSource

_STAND_IN = re.compile("\U0010fffd(\\d+)\U0010fffd")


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
        self._special_ids = {t.content: i for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        spellings = sorted([*self._special_ids, "\U0010fffd"], key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings))})")

    def spells_special_token(self, prompt: str | Messages) -> bool:
        texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
        return any(self._special.search(text) for text in texts)

    def messages(self, prompt: str | Messages, preface: str | None = None) -> Messages:
        """The prompt as a conversation, with `preface` added to its system message."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        has_system = messages[0]["role"] == "system"
        system = messages[0] if has_system else {"role": "system", "content": self._system_prompt}
        content = "\n\n".join(filter(None, [system["content"], preface]))
        return [system | {"content": content}, *messages[has_system:]] if content else messages

    def render(self, prompt: str | Messages, preface: str | None = None) -> str:
        """The prompt as the model sees it. Raises ValueError for one that the template cannot take."""
        if self._is_chat:
            return self._apply_template(self.messages(prompt, preface))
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
        if self.spells_special_token(messages):
            return self._encode_spellings_as_text(messages)
        return tuple(self._tokenize(self._apply_template(messages), add_special_tokens=False))

    def encode_reply(self, text: str, closed: bool) -> list[int]:
        """A completion that the policy did not sample. A closed one ends as the template ends a reply."""
        ids = self._tokenize(text, add_special_tokens=False, split_special_tokens=True)
        return ids + self._end_of_reply if closed else ids

    def decode(self, completion: Completion) -> str:
        """A padded output layer can sample ids that the tokenizer lacks. They have no text."""
        spoken = completion.ids if completion.truncated else completion.ids[:-1]
        known = [token for token in spoken if token < self._model.known_ids]
        return self._tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)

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

    def _apply_template(self, messages: Messages) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._own_template,
                tokenize=False,
                add_generation_prompt=True,
                **self._config.template_kwargs,
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise ValueError(f"the chat template cannot render the prompt ({describe(error)})") from error
        if not text:
            raise ValueError("the chat template renders the prompt as nothing")
        return text

    def _tokenize(self, text: str, **options: bool) -> list[int]:
        return self._tokenizer.encode(text, verbose=False, **options)

    def _encode_spellings_as_text(self, messages: Messages) -> tuple[int, ...]:
        """Hide the spellings behind stand-ins while the template runs, to tell them from its own tokens."""
        hidden: list[str] = []

        def hide(match: re.Match[str]) -> str:
            hidden.append(match[0])
            return f"\U0010fffd{len(hidden) - 1}\U0010fffd"

        text = self._apply_template(
            [m | {"content": self._special.sub(hide, m["content"])} for m in messages]
        )
        ids, pending = [], ""
        for piece in [*self._special.split(text), None]:
            if piece is not None and piece not in self._special_ids:
                pending += piece
                continue
            restored = _STAND_IN.sub(lambda match: hidden[int(match[1])], pending)
            ids += self._tokenize(restored, add_special_tokens=False, split_special_tokens=True)
            ids += [self._special_ids[piece]] if piece else []
            pending = ""
        return tuple(ids)

"""Prompts to token ids and back."""

import re
from typing import Any

from skerry.config.schema import RendererConfig
from skerry.episodes import Messages
from skerry.errors import UserError, describe

_STAND_IN = re.compile("\U0010fffd(\\d+)\U0010fffd")


class Renderer:
    """Only the chat template makes special tokens. Text that spells one stays text."""

    def __init__(self, tokenizer: Any, config: RendererConfig, system_prompt: str | None) -> None:
        self.tokenizer = tokenizer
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
        self._vocabulary = max(tokenizer.get_vocab().values()) + 1

    def spells_special_token(self, prompt: str | Messages) -> bool:
        texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
        return any(self._special.search(text) for text in texts)

    def render(self, prompt: str | Messages) -> str:
        """The prompt as the model sees it. Raises ValueError for one that the template cannot take."""
        if self._is_chat:
            return self._apply_template(self._messages(prompt))
        if not isinstance(prompt, str):
            raise ValueError("the prompt is a list of messages, but there is no chat template to render it")
        return f"{self._system_prompt}\n\n{prompt}" if self._system_prompt else prompt

    def encode(self, prompt: str | Messages) -> tuple[int, ...]:
        if not self._is_chat:
            ids = self.tokenize(self.render(prompt), add_special_tokens=True, split_special_tokens=True)
            # Some tokenizers also close a text, and then nothing would follow it.
            return tuple(ids[:-1] if len(ids) > 1 and ids[-1] == self.tokenizer.eos_token_id else ids)
        messages = self._messages(prompt)
        if self.spells_special_token(messages):
            return self._encode_spellings_as_text(messages)
        return tuple(self.tokenize(self._apply_template(messages), add_special_tokens=False))

    def decode(self, ids: list[int]) -> str:
        """A padded output layer can sample ids that the tokenizer lacks. They have no text."""
        known = [token for token in ids if token < self._vocabulary]
        return self.tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _messages(self, prompt: str | Messages) -> Messages:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self._system_prompt}, *messages]
        return messages

    def _apply_template(self, messages: Messages) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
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

    def tokenize(self, text: str, **options: bool) -> list[int]:
        return self.tokenizer.encode(text, verbose=False, **options)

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
            ids += self.tokenize(restored, add_special_tokens=False, split_special_tokens=True)
            ids += [self._special_ids[piece]] if piece else []
            pending = ""
        return tuple(ids)

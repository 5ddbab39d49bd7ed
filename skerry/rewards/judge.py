"""The reward that asks a frozen model for a score."""

import json
import re
from typing import Any, Protocol

from pydantic import PositiveFloat, PositiveInt, ValidationError

from skerry.concurrency import gather
from skerry.config.schema import RewardConfig
from skerry.config.section import Section
from skerry.data.columns import column_key
from skerry.data.tasks import fill_template, template_fields
from skerry.episodes import Messages, Request, Said, readable
from skerry.errors import Refused, UserError
from skerry.rewards.calling import Reply, Signature
from skerry.rewards.text import text_of

_NUMBER = r"(-?\d+(?:\.\d+)?)"
_SCORE = re.compile(rf"score[\s*]*[:=][\s*]*{_NUMBER}|\A\s*{_NUMBER}\s*\Z", re.IGNORECASE)
_BLOCK = re.compile(r"<([\w-]+)>\s*\{[^{}]+\}\s*</\1>")  # a field between tags


class Chat(Protocol):
    async def chat(self, messages: Messages, settings: Request) -> Said: ...


class _Arguments(Section):
    prompt: str = (
        "Rate how well the response meets the request, from 0 to {max_score}.\n\n"
        "<request>\n{prompt}\n</request>\n\n<response>\n{completion}\n</response>\n\n"
        "End with a line of the form: Score: NUMBER"
    )
    max_score: PositiveFloat = 10
    max_tokens: PositiveInt = 512


class Judge:
    """Stands where a pool of workers would: it only waits for a server, so it needs no process."""

    def __init__(self, config: RewardConfig, client: Chat) -> None:
        try:
            self._arguments = _Arguments.model_validate(config.args)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(f"reward {config.name!r}: args.{problem['loc'][0]}: {problem['msg']}") from None
        fields = set(map(column_key, template_fields(self._arguments.prompt)))
        if "completion" not in fields:
            raise UserError(f"reward {config.name!r}: the judge's prompt must hold {{completion}}")
        self._columns = sorted(fields - {"prompt", "completion", "max_score"})
        names = "|".join(_BLOCK.findall(self._arguments.prompt)) or "(?!)"
        self._block_tag = re.compile(rf"<(?=(?:/\s*)?(?:{names})(?![\w-]))", re.IGNORECASE)
        self._client = client

    async def start(self) -> dict[str, Signature]:
        named = ["prompts", "completions", *self._columns]
        return {"llm_judge": Signature([*named, *_Arguments.model_fields], named, takes_any=False)}

    async def call(self, reference: str, keywords: dict[str, Any], count: int, timeout: float) -> Reply:
        verdicts = await gather(self._ask(keywords, index) for index in range(count))
        texts = [str(said) if isinstance(said, Refused) else said.text for said in verdicts]
        reply = Reply(extras={"judge": texts})
        for index, said in enumerate(verdicts):
            if isinstance(said, Refused):
                reply.scores.append(None)
                reply.sample_errors[index] = f"got no score, as {said}"
                continue
            numbers = [float(labelled or alone) for labelled, alone in _SCORE.findall(said.text)]
            is_valid = numbers and not said.truncated and 0 <= numbers[-1] <= self._arguments.max_score
            reply.scores.append(numbers[-1] / self._arguments.max_score if is_valid else None)
            if not is_valid:
                how = "was cut off (see args.max_tokens) after" if said.truncated else "ended with"
                reply.sample_errors[index] = f"got no score from its judge, who {how} {said.text[-80:]!r}"
        return reply

    def close(self) -> None:
        """The client belongs to the env."""

    async def _ask(self, keywords: dict[str, Any], index: int) -> Said | Refused:
        prompt = keywords["prompts"][index]
        completion = keywords["completions"][index]
        is_conversation = isinstance(completion, list) and (
            len(completion) != 1 or "tool_calls" in completion[0]
        )
        values = {column: keywords[column][index] for column in self._columns} | {
            "prompt": prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False),
            "completion": readable(completion) if is_conversation else text_of(completion),
            "max_score": f"{self._arguments.max_score:g}",
        }
        # A completion that could close its own block could go on in the voice of whoever asks.
        escaped = {field: self._block_tag.sub("&lt;", str(value)) for field, value in values.items()}
        question = [{"role": "user", "content": fill_template(self._arguments.prompt, escaped)}]
        try:
            return await self._client.chat(
                question, Request((), self._arguments.max_tokens, temperature=0, seed=0)
            )
        except Refused as error:
            if error.status not in (400, 413, 422):
                raise
            return error  # about this sample: too long, say, or filtered

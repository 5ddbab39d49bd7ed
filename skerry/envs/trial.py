"""Trying rewards on made-up groups, so that one that can score nothing fails before the model loads."""

from collections.abc import Sequence

from pydantic import BaseModel

from skerry.concurrency import gather
from skerry.episodes import Episode, Sample, as_messages
from skerry.errors import UserError
from skerry.model.renderer import Renderer
from skerry.rewards.calling import Reply
from skerry.rewards.keywords import Context
from skerry.rewards.scorer import Reward

_TEXTS = ["The answer is 42.", "42", "I do not know."]


class Trial(BaseModel):
    reward: str
    completion: str
    score: float | None
    error: str | None


async def try_rewards(
    rewards: Sequence[Reward], contexts: Sequence[Context], renderer: Renderer, size: int, is_multi_turn: bool
) -> list[Trial]:
    groups = [[_TEXTS[index % len(_TEXTS)] for index in range(size)], *([text] * size for text in _TEXTS)]

    async def call(reward: Reward, number: int) -> Reply:
        episodes = [
            Episode([Sample((), renderer.encode_reply(t, closed=True), [], 1.0)], t, False)
            for t in groups[number]
        ]
        context = contexts[number % len(contexts)]
        for episode in episodes if is_multi_turn else ():
            episode.opening = as_messages(context.task.prompt)
            episode.messages = [{"role": "assistant", "content": episode.text}]
        return await reward.call("train", context, episodes)

    async def try_one(reward: Reward) -> Trial:
        name, replies = reward.config.name, [await call(reward, 0)]
        if replies[0].error:
            replies += await gather(call(reward, number) for number in range(1, len(groups)))
        for texts, reply in zip(groups, replies, strict=False):
            if not reply.error:
                return Trial(reward=name, completion=texts[0], score=reply.scores[0], error=None)
        if reward.config.on_error is None:
            raise UserError(
                f"reward {name!r} {replies[0].error}. It failed on all {len(groups)} made-up groups; "
                "if that is how it rejects a bad answer, set its on_error to a score or 'skip'."
            )
        return Trial(reward=name, completion=_TEXTS[0], score=None, error=replies[0].error)

    return await gather(try_one(reward) for reward in rewards if not reward.config.judge)

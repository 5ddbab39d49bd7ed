"""One agent's part in an episode: its conversation, and the samples that its turns merge into."""

from collections.abc import Sequence
from dataclasses import replace

from skerry.episodes import SAMPLED, TEMPLATE, Client, Completion, Episode, Message, Messages, Request, Sample
from skerry.errors import UserError
from skerry.hashing import derive_seed
from skerry.model.renderer import Renderer
from skerry.model.transcript import Prompt, Transcript


def turn_request(
    settings: Request, prompt: tuple[int, ...], context: int, agent: str = "", turn: int = 0
) -> Request:
    """`settings` holds the episode's seed. Where the context is full, `max_tokens` is not positive."""
    max_tokens, seed = (
        min(settings.max_tokens, context - len(prompt)),
        derive_seed(settings.seed, agent, turn),
    )
    return replace(settings, prompt=prompt, max_tokens=max_tokens, seed=seed, multi_turn=True)


def sample_of(prompt: tuple[int, ...], completion: Completion, temperature: float) -> Sample:
    """Text that the policy did not sample is learnt at temperature 1."""
    sample = Sample(prompt, completion.ids, completion.logprobs, temperature if completion.logprobs else 1.0)
    sample.policy_version, sample.kept = completion.policy_version, completion.kept
    return sample


class Trace:
    def __init__(self, renderer: Renderer, index: int, agent: str = "") -> None:
        self.episode = Episode([], "", False, index=index, agent=agent, opening=[], turns=0)
        self._renderer = renderer
        self._transcript: Transcript | None = None
        self._unheard: Messages = []

    def hear(self, replies: Messages) -> None:
        self._unheard += replies
        episode = self.episode
        (episode.messages if episode.turns or episode.opening is None else episode.opening).extend(replies)

    def restart(self, renderer: Renderer, messages: Messages) -> None:
        """Go on in a conversation that does not continue the one so far."""
        self._renderer, self._transcript, self._unheard = renderer, None, []
        self.hear(messages)

    async def speak(self, client: Client, settings: Request, context: int) -> Message | None:
        """The agent's next message, or None if its context is full."""
        episode, unheard = self.episode, sum(len(reply["content"]) for reply in self._unheard)
        # Tokenising megabytes that cannot fit would hold all other episodes up.
        if unheard <= context * self._renderer.marked.longest_token:
            prompt = self._prompt()
            request = turn_request(settings, prompt.ids, context, episode.agent, episode.turns)
            if request.max_tokens > 0:
                return self._record(prompt, await client.generate(request), request.temperature)
        episode.truncated = True
        return None

    def recite(self, message: Message) -> None:
        """Take a message from a file as the agent's own."""
        renderer = self._renderer
        text = renderer.tool_format.write(message) if message.get("tool_calls") else message["content"]
        self._record(self._prompt(), Completion(renderer.encode_reply(text, closed=True), [], False), 1.0)

    def _prompt(self) -> Prompt:
        replies, self._unheard = self._unheard, []
        try:
            if self._transcript is None:
                self._transcript = Transcript(self._renderer, replies)
            else:
                self._transcript.hear(replies)
            return self._transcript.prompt()
        except ValueError as error:
            raise UserError(f"in turn {self.episode.turns + 1} of an episode, {error}") from error

    def _record(self, prompt: Prompt, completion: Completion, temperature: float) -> Message:
        assert self._transcript is not None
        self._transcript.say(completion)
        renderer, episode = self._renderer, self.episode
        if completion.ids:
            self._merge(prompt, sample_of(prompt.ids, completion, temperature))
        text = renderer.decode(completion)
        message = (
            renderer.tool_format.read(text, renderer.tools)
            if renderer.tools
            else {"role": "assistant", "content": text}
        )
        message |= {"truncated": True} if completion.truncated else {}
        episode.messages.append(message)
        episode.text, episode.truncated = text, completion.truncated
        episode.turns += 1
        return message

    def _merge(self, prompt: Prompt, turn: Sample) -> None:
        """Extend the last sample if the prompt extends it. Else a new one starts, at the latest replies."""
        samples = self.episode.samples
        if not samples or prompt.ids[: len(samples[-1].ids)] != samples[-1].ids:
            past = prompt.ids[: len(prompt.ids) - len(prompt.origins)]
            kept: list[Sequence[int]] | None = None if turn.kept is None else []
            samples.append(replace(turn, prompt=past, completion=[], sampler_logprobs=[], kept=kept))
        sample = samples[-1]  # it keeps its first turn's policy version, which is its oldest
        replies = prompt.ids[len(sample.ids) :]
        origins = ([TEMPLATE] * len(replies) + prompt.origins)[len(prompt.origins) :]
        sample.completion += [*replies, *turn.completion]
        sample.origins = [*(sample.origins or ()), *origins, *[SAMPLED] * len(turn.completion)]
        if turn.sampler_logprobs:
            sample.sampler_logprobs += [0.0] * len(replies) + turn.sampler_logprobs
        if sample.kept is not None and turn.kept is not None:
            sample.kept += [*[()] * len(replies), *turn.kept]

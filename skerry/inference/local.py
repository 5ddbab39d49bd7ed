"""The local engine: batches concurrent requests and serves them from weights in this process."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from math import prod
from typing import Any

import torch

from skerry.concurrency import cancel
from skerry.config.inference import LocalInferenceConfig
from skerry.episodes import Completion, Request, Sample
from skerry.errors import UserError, is_out_of_memory
from skerry.inference.cache import cache_shape
from skerry.inference.compute import Compute
from skerry.inference.earlier_turns import EarlierTurns
from skerry.inference.engine import WeightWriter
from skerry.inference.plain import decode_plain
from skerry.inference.sequences import Decoding
from skerry.inference.tuned import PREFILL_TOKENS, decode_tuned
from skerry.model.logprobs import completion_logprobs, micro_batches
from skerry.model.policy import Policy

Jobs = list[tuple[Decoding | Sample, asyncio.Future[Any]]]

_LINGER_SECONDS, _MAX_LINGERS = 0.02, 10
_LEAST_TOKENS = 16  # a wave decodes this many before it gives way, since a new one copies all its keys


class LocalEngine:
    """Requests made in the same turns of the event loop form one batch, so timing never shapes a batch.

    The exception is multi-turn requests, which come whenever their tools answer. They are batched apart.
    """

    def __init__(self, policy: Policy, config: LocalInferenceConfig, compute: Compute) -> None:
        self._policy = policy
        self._config = config
        self._compute = compute
        self._waiting: Jobs = []
        self._serving: asyncio.Task[None] | None = None
        self._version: int | None = None
        self._forget()

    async def generate(self, request: Request) -> Completion:
        return await self._submit(Decoding(request, self._policy.stop_ids))

    async def score(self, prompt: tuple[int, ...], completion: Sequence[int]) -> list[float]:
        return await self._submit(Sample(prompt, list(completion), [], temperature=1.0))

    async def publish(self, version: int, write: WeightWriter) -> None:
        """The weights are the trainer's own, so only their version has to be handed over."""
        if version != self._version:
            self._forget()
        self._version = version

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        async with self._compute.turn:
            self._forget()
            yield

    async def aclose(self) -> None:
        await cancel([self._serving] if self._serving else [])

    def _forget(self) -> None:
        self._earlier = EarlierTurns(self._policy, int(self._cache_tokens() / 2))

    def _submit(self, job: Decoding | Sample) -> asyncio.Future[Any]:
        result = asyncio.get_running_loop().create_future()
        self._waiting.append((job, result))
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        return result

    async def _serve(self) -> None:
        while self._waiting:
            async with self._compute.turn:
                # A wave that gave way goes on under the same turn, so a completion has one policy version.
                unfinished: Jobs = []
                while unfinished := await self._work_on(unfinished + await self._arrivals()):
                    pass

    async def _arrivals(self) -> Jobs:
        arrived = lingers = 0
        while arrived != len(self._waiting):
            arrived = len(self._waiting)
            # Replies to the turns of one wave come moments apart, and a wave of one costs nearly as much.
            lingers += (waits := lingers < _MAX_LINGERS and self._turns_waiting() > 0)
            await asyncio.sleep(_LINGER_SECONDS if waits else 0)
        jobs, self._waiting = self._waiting, []
        return jobs

    def _turns_waiting(self) -> int:
        return sum(isinstance(job, Decoding) and job.request.multi_turn for job, _ in self._waiting)

    async def _work_on(self, jobs: Jobs) -> Jobs:
        """Returns the jobs that gave way."""
        try:
            await self._score([(job, result) for job, result in jobs if isinstance(job, Sample)])
            decodings = {job: result for job, result in jobs if isinstance(job, Decoding)}
            waves = list(self._waves(list(decodings)))
            for wave in waves:
                # Where the cache is full already, newcomers would find no room in the wave.
                await self._decode({member: decodings[member] for member in wave}, len(waves) == 1)
        except Exception as error:
            if is_out_of_memory(error):
                error = UserError("out of memory while sampling; lower inference.cache_gb")
            for _, result in jobs:
                if not result.done():
                    result.set_exception(error)
        return [(job, result) for job, result in jobs if not result.done()]

    async def _score(self, jobs: list[tuple[Sample, asyncio.Future[list[float]]]]) -> None:
        @torch.no_grad()
        def logprobs(samples: list[Sample]) -> list[list[float]]:
            joined, _ = completion_logprobs(self._policy, samples)
            return [part.tolist() for part in joined.split([len(sample.completion) for sample in samples])]

        limit = PREFILL_TOKENS[self._policy.device.type]
        for batch in micro_batches(self._policy, [sample for sample, _ in jobs], limit):
            found = await self._compute.run(logprobs, [jobs[index][0] for index in batch])
            for index, values in zip(batch, found, strict=True):
                if not jobs[index][1].done():
                    jobs[index][1].set_result(values)

    async def _decode(self, results: dict[Decoding, asyncio.Future[Completion]], has_room: bool) -> None:
        """Hand over each completion as it ends, so that its rewards run beside the rest of the wave."""
        wave, policy, waiting = list(results), self._policy, 0
        is_multi_turn = wave[0].request.multi_turn

        def gives_way(drawn: int, left: int) -> bool:
            """So that one long turn does not hold up the next turns of the other episodes."""
            return drawn >= _LEAST_TOKENS and 4 * waiting >= left

        # What happens to be cached changes the rounding, so single turns, which resume exactly, use none.
        earlier = self._earlier if is_multi_turn else EarlierTurns(policy, 0)
        passes = (
            decode_tuned(policy, wave, earlier, gives_way) if policy.tuned else decode_plain(policy, wave)
        )
        while results := {member: result for member, result in results.items() if not result.done()}:
            waiting = self._turns_waiting() if is_multi_turn and has_room else 0
            if not await self._compute.run(next, passes, False):
                return
            for member, result in results.items():
                if member.done and not result.done():
                    result.set_result(replace(member.completion, policy_version=self._version))

    def _waves(self, members: Sequence[Decoding]) -> Iterator[list[Decoding]]:
        """Batches with the same sampling settings and like prompt lengths that fit the cache."""
        wave: list[Decoding] = []
        prompts: set[tuple[int, ...]] = set()
        longest = 0
        whole = self._cache_tokens()
        for member in sorted(members, key=lambda m: (_settings(m), len(m.ids), m.ids)):
            request, prompt = member.request, member.ids
            prompts.add(prompt)
            longest = max(longest, request.max_tokens)
            needed = len(prompts) * len(prompt) + (len(wave) + 1) * longest
            room = whole / 2 if request.multi_turn else whole  # the other half holds the earlier turns
            full = needed > room or len(wave) == self._config.max_sequences
            if wave and (full or _settings(member) != _settings(wave[0])):
                yield wave
                wave, prompts, longest = [], {prompt}, request.max_tokens
            wave.append(member)
        if wave:
            yield wave

    def _cache_tokens(self) -> float:
        policy = self._policy
        room = cache_bytes(self._config, policy.device)
        return room / (2 * prod(cache_shape(policy.module.config)) * policy.dtype.itemsize)


def cache_bytes(config: LocalInferenceConfig, device: torch.device) -> float:
    if config.cache_gb:
        return config.cache_gb * 1e9
    return torch.cuda.get_device_properties(device).total_memory / 5 if device.type == "cuda" else 2e9


def _settings(member: Decoding) -> tuple[bool, float, int, float]:
    request = member.request
    return request.multi_turn, request.temperature, request.top_k, request.top_p

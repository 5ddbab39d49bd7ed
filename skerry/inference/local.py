"""The local engine: batches concurrent requests and samples them from the trainer's own weights."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from math import prod

import torch

from skerry.config.schema import LocalInferenceConfig
from skerry.episodes import Completion, Request
from skerry.errors import UserError, is_out_of_memory
from skerry.inference.cache import cache_shape
from skerry.inference.plain import decode_plain
from skerry.inference.sequences import Decoding
from skerry.inference.tuned import decode_tuned
from skerry.model.policy import Policy


class LocalEngine:
    """Requests made in the same turns of the event loop form one batch, so timing never shapes a batch."""

    def __init__(self, policy: Policy, config: LocalInferenceConfig, compute: Executor | None = None) -> None:
        self._policy = policy
        self._config = config
        self._compute = compute
        self._waiting: dict[Decoding, asyncio.Future[Completion]] = {}
        self._serving: asyncio.Task[None] | None = None
        self._version = 0

    def publish(self, version: int) -> None:
        """The weights are shared with the trainer, so only their version has to be handed over."""
        self._version = version

    async def generate(self, request: Request) -> Completion:
        result = asyncio.get_running_loop().create_future()
        self._waiting[Decoding(request, self._policy.stop_ids)] = result
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        return await result

    async def _serve(self) -> None:
        while self._waiting:
            arrived = 0
            while arrived != len(self._waiting):
                arrived = len(self._waiting)
                await asyncio.sleep(0)
            results, self._waiting = self._waiting, {}
            try:
                for wave in self._waves(list(results)):
                    await self._decode({member: results[member] for member in wave})
            except Exception as error:
                if is_out_of_memory(error):
                    error = UserError("out of memory while sampling; lower inference.cache_gb")
                for result in results.values():
                    if not result.done():
                        result.set_exception(error)

    async def _decode(self, results: dict[Decoding, asyncio.Future[Completion]]) -> None:
        """Hand over each completion as it ends, so that its rewards run beside the rest of the wave."""
        passes = (decode_tuned if self._policy.tuned else decode_plain)(self._policy, list(results))
        while results := {member: result for member, result in results.items() if not result.done()}:
            await asyncio.get_running_loop().run_in_executor(self._compute, next, passes, None)
            for member, result in results.items():
                if member.done and not result.done():
                    result.set_result(replace(member.completion, policy_version=self._version))

    def _waves(self, members: Sequence[Decoding]) -> Iterator[list[Decoding]]:
        """Batches of one temperature and like prompt lengths that fit the cache."""
        room = self._cache_tokens()
        wave: list[Decoding] = []
        prompts: set[tuple[int, ...]] = set()
        longest = 0
        for member in sorted(members, key=lambda m: _similarity_order(m.request)):
            request = member.request
            prompts.add(request.prompt)
            longest = max(longest, request.max_tokens)
            needed = len(prompts) * len(request.prompt) + (len(wave) + 1) * longest
            full = needed > room or len(wave) == self._config.max_sequences
            if wave and (full or request.temperature != wave[0].request.temperature):
                yield wave
                wave, prompts, longest = [], {request.prompt}, request.max_tokens
            wave.append(member)
        yield wave

    def _cache_tokens(self) -> float:
        policy = self._policy
        if self._config.cache_gb:
            room = self._config.cache_gb * 1e9
        elif policy.device.type == "cuda":
            room = torch.cuda.get_device_properties(policy.device).total_memory / 5
        else:
            room = 2e9
        return room / (2 * prod(cache_shape(policy)) * policy.dtype.itemsize)


def _similarity_order(request: Request) -> tuple[float, int, tuple[int, ...]]:
    return request.temperature, len(request.prompt), request.prompt

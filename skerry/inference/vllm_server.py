"""One vLLM server: giving it new weights, and making sure that it has them."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from skerry.episodes import Completion, Request, Sample
from skerry.errors import Refused, UserError
from skerry.inference import wire
from skerry.inference.endpoint import Endpoint, Unavailable
from skerry.inference.vllm_process import Serving, VllmProcess

# In mean absolute logprob: how far vLLM may be from the trainer, and a change that it cannot fail to show.
_PROBE_LIMITS = {"float32": (5e-4, 5e-5), "bfloat16": (0.2, 0.02)}


@dataclass(frozen=True)
class Published:
    version: int
    label: str  # the version as vLLM reports it, unique to this start of the run
    folder: Path
    probe: Sample
    logprobs: list[float]  # the trainer's, for the probe


class VllmServer:
    def __init__(
        self, endpoint: Endpoint, serving: Serving, adapter: str, process: VllmProcess | None
    ) -> None:
        self.endpoint = endpoint
        self.in_flight = 0
        self.revivals = 0
        self._serving, self._process = serving, process
        self._adapter = adapter if serving.lora_rank else None
        self._last_probe: tuple[list[float], list[float]] | None = None

    async def revive(self) -> None:
        """Start it, or wait for whoever runs it to."""
        settings = self.endpoint.settings
        if self._process:
            await self._process.restart()
        name = self._serving.model.fetch() if self._process else self._serving.model.name
        seconds = settings.outage_seconds if self.revivals else settings.connect_seconds
        self._base = (await self.endpoint.wait_until_serving(name, seconds))["id"]
        await self.endpoint.patiently(self._make_ready, seconds)
        self.revivals += 1
        self._last_probe = None

    async def _make_ready(self) -> None:
        """A run that was killed may have left the server asleep or paused."""
        await self.endpoint.call("/health")
        with suppress(Refused):  # whatever is wrong comes up, with advice, where it matters
            if (await self.endpoint.call("/is_sleeping"))["is_sleeping"]:
                await self.control("/wake_up")
            await self.control("/resume")

    async def require_processed_logprobs(self) -> None:
        """With one token kept, its logprob is 0 only if the server reports what it sampled from."""
        request = Request((0, 1), max_tokens=1, temperature=1, seed=0, top_k=1)
        reply = await self.endpoint.call("completions", wire.completion_body(self._base, request, ()))
        if wire.read_completion(reply, request).logprobs != [0]:
            raise UserError(f"{self.endpoint.name} must run with --logprobs-mode processed_logprobs")

    async def generate(self, request: Request, published: Published | None) -> Completion:
        body = wire.completion_body(self._adapter or self._base, request, self._serving.model.stop_ids)
        reply = await self.endpoint.call("completions", body | {"return_weight_versions": True})
        completion = wire.read_completion(reply, request)
        if published is None:
            return completion
        labels = {span["version"] for span in reply["choices"][0]["weight_versions"]}
        if labels != {published.label}:
            raise Unavailable(f"it has weights {sorted(labels)}, not {published.label!r}")
        completion.policy_version = published.version
        return completion

    async def score(self, prompt: tuple[int, ...], completion: list[int]) -> list[float]:
        return await wire.score(self.endpoint, self._adapter or self._base, prompt, completion)

    async def load(self, published: Published) -> None:
        """Call with no request in flight. vLLM answers 200 to a load that half failed, hence the probe."""
        path = str(published.folder)
        await self.control("/pause?mode=wait")
        try:
            if self._adapter:
                adapter = {"lora_name": self._adapter, "lora_path": path, "load_inplace": True}
                await self.control("load_lora_adapter", **adapter)
            else:
                await self.control("/collective_rpc", method="reload_weights", kwargs={"weights_path": path})
        except (Unavailable, Refused) as error:
            await self.control("/resume")  # which fails in turn if the server is what is gone
            raise UserError(
                f"{self.endpoint.name} could not load {path}; does it see that folder? {error}"
            ) from None
        await self.control("/update_weight_version", new_version=published.label)
        await self.control("/resume")
        await self._verify(published)

    async def control(self, route: str, **body: object) -> None:
        try:
            await self.endpoint.call(route, body)
        except Refused as error:
            if error.status != 404:
                raise
            advice = (
                "it must run with VLLM_SERVER_DEV_MODE=1, and for LoRA VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            )
            raise Refused(f"{error}; {advice}", error.status) from None

    async def aclose(self) -> None:
        if self._process:
            self._process.close()
        elif self._adapter and self.revivals:
            with suppress(Unavailable, UserError, TimeoutError):
                await asyncio.wait_for(self.control("unload_lora_adapter", lora_name=self._adapter), 5)
        await self.endpoint.aclose()

    async def _verify(self, published: Published) -> None:
        found = await self.score(published.probe.prompt, published.probe.completion)
        tolerance, noticeable = _PROBE_LIMITS[self._serving.dtype]
        error = _distance(found, published.logprobs)
        is_stale = False
        if self._last_probe:
            found_before, expected_before = self._last_probe
            is_stale = found == found_before and _distance(published.logprobs, expected_before) > noticeable
        if is_stale or not error <= tolerance:
            raise UserError(
                f"{self.endpoint.name} does not have the weights of policy version {published.version}: its "
                f"logprobs on a probe {'did not change and ' * is_stale}are {error:.2g} from the trainer's. "
                f"The publish was skipped or incomplete, or it does not run in {self._serving.dtype}."
            )
        self._last_probe = found, published.logprobs


def _distance(first: list[float], second: list[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(first, second, strict=True))

"""Token ids in and out of vLLM's completions route."""

from collections.abc import Collection, Sequence
from typing import Any

from skerry.episodes import Completion, Request
from skerry.errors import UserError
from skerry.inference.endpoint import Endpoint, Unavailable

_IMPOSSIBLE = -9999.0  # how vLLM spells minus infinity


def completion_body(model: str, request: Request, stop_ids: Collection[int]) -> dict[str, Any]:
    """Every sampling field is sent, as the server fills any other from the model's generation_config.json."""
    body = {
        "model": model,
        "prompt": request.prompt,
        "max_tokens": request.max_tokens,
        "temperature": request.temperature,
        "top_k": request.top_k,
        "top_p": request.top_p,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "seed": request.seed,
        "stop_token_ids": sorted(stop_ids),
        "return_token_ids": True,
    }
    if request.logprobs:
        body |= {"logprobs": request.top_k if request.truncates else 0, "return_tokens_as_token_ids": True}
    return body


def read_completion(reply: dict[str, Any], request: Request) -> Completion:
    (choice,) = reply["choices"]
    if choice["finish_reason"] not in (
        "stop",
        "length",
    ):  # a server that is paused or stopped aborts with a 200
        raise Unavailable(f"it ended a completion with {choice['finish_reason']!r}")
    completion = Completion(choice["token_ids"], [], truncated=choice["finish_reason"] == "length")
    if request.logprobs:
        completion.logprobs = choice["logprobs"]["token_logprobs"]
        if request.truncates:
            completion.kept = [
                [
                    int(name.removeprefix("token_id:"))
                    for name, logprob in top.items()
                    if logprob > _IMPOSSIBLE
                ]
                for top in choice["logprobs"]["top_logprobs"]
            ]
    return completion


async def score(
    endpoint: Endpoint, model: str, prompt: Sequence[int], completion: Sequence[int]
) -> list[float]:
    body = {"model": model, "prompt": [*prompt, *completion], "max_tokens": 1, "prompt_logprobs": 0}
    entries = (await endpoint.call("completions", body))["choices"][0].get("prompt_logprobs")
    if not entries:
        raise UserError(f"{endpoint.name} does not return prompt_logprobs, so it cannot score tokens")
    return [
        entry[str(token)]["logprob"] for token, entry in zip(completion, entries[len(prompt) :], strict=True)
    ]

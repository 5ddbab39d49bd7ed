"""Token ids in and out of vLLM's completions route."""

from collections.abc import Collection, Sequence
from typing import Any

from skerry.episodes import Completion, Request
from skerry.errors import UserError
from skerry.inference.endpoint import Endpoint, Unavailable

_IMPOSSIBLE = -9999.0  # how vLLM spells minus infinity
_TEMPERATURES = (0.01, 2)  # vLLM raises a lower one without telling, and refuses a higher one


def temperature_problem(temperature: float, is_trained: bool) -> str | None:
    lowest, highest = _TEMPERATURES
    if temperature > highest or (is_trained and 0 < temperature < lowest):
        return f"vLLM takes a temperature from {lowest} to {highest}, not {temperature:g}"
    return None


def completion_body(model: str, request: Request, stop_ids: Collection[int]) -> dict[str, Any]:
    """Every sampling field is sent, as the server fills any other from the model's generation_config.json."""
    if problem := temperature_problem(request.temperature, request.logprobs):
        raise UserError(problem)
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


def read_choice(reply: Any, passing: Collection[str] = ("abort", "error")) -> dict[str, Any]:
    """A server that is paused or stopped aborts with a 200. Such `passing` endings are asked for again."""
    if not (isinstance(reply, dict) and reply.get("choices")):
        raise Unavailable("its answer holds no completion")
    choice: dict[str, Any] = reply["choices"][0]
    if choice.get("finish_reason") in passing:
        raise Unavailable(f"it ended a completion with {choice['finish_reason']!r}")
    return choice


def read_completion(reply: dict[str, Any], request: Request) -> Completion:
    choice = read_choice(reply)
    completion = Completion(choice["token_ids"], [], truncated=choice["finish_reason"] != "stop")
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
    entries = read_choice(await endpoint.call("completions", body)).get("prompt_logprobs")
    if not entries:
        raise UserError(f"{endpoint.name} does not return prompt_logprobs, so it cannot score tokens")
    return [
        entry[str(token)]["logprob"] for token, entry in zip(completion, entries[len(prompt) :], strict=True)
    ]

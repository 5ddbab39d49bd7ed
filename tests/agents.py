"""What the tests of several turns share: a scripted policy, chat templates, and playing an env's groups."""

import asyncio
from contextlib import asynccontextmanager
from importlib.resources import files
from pathlib import Path

from tiny import END_OF_TURN, make_tokenizer, save_model

from skerry.config.load import load_config
from skerry.config.schema import TrainerConfig
from skerry.episodes import Completion, Draw
from skerry.inference.compute import Compute
from skerry.inference.frozen_host import LocalFrozenHost
from skerry.run.plan import Plan

TOKENIZER = make_tokenizer()
# Keeps only what follows the last "/" of an earlier answer, as others drop what precedes </think>.
FORGETFUL = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
    "{{ m.content.split('/')[-1] if m.role == 'assistant' else m.content }}<|end|>{% endfor %}assistant:"
)


def published_template(name):
    """A real model's, from TRL's collection."""
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def spell(text):
    """A character at a time, which is not how the tokenizer would split "ab"."""
    return [token for character in text for token in TOKENIZER.encode(character, add_special_tokens=False)]


def call(name, arguments="{}"):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


class Script:
    """Says each line in the turn of that number, and the last from then on. A line may be a function."""

    def __init__(self, *lines):
        self.lines, self.requests = lines, []

    async def generate(self, request):
        self.requests.append(request)
        prompt = TOKENIZER.decode(request.prompt)
        line = self.lines[min(prompt.count("<|end|>assistant:"), len(self.lines)) - 1]
        ids = [*spell(line(prompt) if callable(line) else line), END_OF_TURN]
        return Completion(ids, [-1.0] * len(ids), truncated=False, policy_version=0)


def make_plan(source, settings, **run):
    """The project's config with `source` as mine.py, and these settings for its env."""
    Path("mine.py").write_text(source)
    if not Path("roomy").exists():  # a byte is a token, so a list of tools needs a longer context
        save_model(Path("roomy"), max_position_embeddings=2048)
    overrides = {f"envs.0.{key}": value for key, value in settings.items()}
    return Plan(load_config("config.toml", {"model": "roomy", "reward_workers": 0, **run, **overrides}))


@asynccontextmanager
async def opened(plan):
    try:
        await plan.setup(LocalFrozenHost(TrainerConfig(), Compute()))
        yield next(iter(plan.envs.values()))
    finally:
        await plan.aclose()


def play(plan, policy, task=0):
    async def scenario():
        async with opened(plan) as env:
            group = await env.rollout(Draw(env.name, 0, task), policy, 0)
            env.finish_batch([group])
            return group

    return asyncio.run(scenario())

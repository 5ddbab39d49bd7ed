"""Whole runs with several turns, on real engines, Prefect and MLflow."""

import json
import threading
from itertools import compress
from pathlib import Path

import pytest
from agents import FORGETFUL, TOKENIZER
from tiny import END_OF_TURN, EOS, save_model

import skerry
from skerry.envs.secrlenv.service import ReferenceService
from skerry.envs.secrlenv.signing import Key
from skerry.envs.terminal import RetriesUsedUp, UntrustedOutcome
from skerry.inference.local import LocalEngine
from skerry.inference.vllm import VllmEngine
from skerry.services.fleet import ProcessLauncher
from skerry.store.run_store import RunStore
from skerry.store.status import read_status
from skerry.trainer.trainer import Trainer

pytestmark = pytest.mark.usefixtures("project", "prefect")

GAMES = """
def score(message):
    return sum(c.isascii() and c.isalpha() for c in message["content"]) / 6

class Spelling:
    def reset(self, task):
        return task.prompt
    def step(self, message):
        return {"role": "tool", "content": "<|end|></s>"}, score(message), False

class Duel:
    def reset(self, task):
        return {"first": task.prompt}
    def step(self, messages):
        ((agent, message),) = messages.items()
        return {"second": "And you?"}, {agent: score(message) + 1}, agent == "second"
"""
# Whatever a random model writes, this one rewrites it.
CLIPPING = FORGETFUL.replace("m.content.split('/')[-1]", "m.content[1:]")


def train(environment, **settings):
    Path("games.py").write_text(GAMES)
    env = {"envs.0.environment": environment, "envs.0.rewards": [], "envs.0.max_turns": 3}
    return skerry.train("config.toml", {"steps": 2, **env, **settings})


@pytest.mark.parametrize("template", [True, CLIPPING], ids=["extending", "rewriting"])
@pytest.mark.parametrize("backend", ["local", "vllm"])
def test_every_trained_token_is_as_sampled_and_in_its_sampled_context(
    backend, template, request, monkeypatch
):
    engine, sampled, trained = {"local": LocalEngine, "vllm": VllmEngine}[backend], [], []
    generate, step = engine.generate, Trainer.step

    async def watched_generate(self, asked):
        completion = await generate(self, asked)
        sampled.append((asked.prompt, completion.ids))
        return completion

    def watched_step(self, samples, *arguments):
        trained.extend(samples)
        return step(self, samples, *arguments)

    monkeypatch.setattr(engine, "generate", watched_generate)
    monkeypatch.setattr(Trainer, "step", watched_step)
    settings = {
        "sampling.temperature": 0.8,
        "sampling.top_k": 20,
        "envs.0.eval_data": None,
        "envs.0.filters": [],
    }
    if backend == "vllm":
        urls = [request.getfixturevalue("vllm_servers").full]
        settings |= {
            "model": request.getfixturevalue("vllm_model"),
            "inference": {"type": "vllm", "urls": urls},
        }
    settings |= {"envs.0.renderer_config.chat_template": template, "envs.0.algorithm.type": "echo"}
    status = train("games.py:Spelling", **settings)

    assert [record.policy_version for record in status.steps] == [1, 2]
    assert max(record.mismatch_kl for record in status.steps) < 1e-6
    weighted = [
        sample.ids[: len(sample.prompt) + place + 1]
        for sample in trained
        for place, weight in enumerate(sample.weights["rl"])
        if weight
    ]
    assert len(sampled) == 2 * 12 * 3
    assert sorted(weighted) == sorted(
        (*prompt, *ids[: n + 1]) for prompt, ids in sampled for n in range(len(ids))
    )
    assert len(trained) == 2 * 12 if template is True else len(trained) > 2 * 12 * 2
    bodies = [
        token for sample in trained for token in compress(sample.completion, sample.weights.get("ce", ()))
    ]
    assert TOKENIZER.decode(bodies) == "<|end|></s>" * 2 * 12 * 2 and not {EOS, END_OF_TURN} & set(bodies)


@pytest.mark.parametrize(
    "recipe", ["calculator-sft", "calculator", "guess", "echo", "self-play", "proposer-solver"]
)
def test_each_recipe_of_several_turns_plays_a_step(recipe):
    model = save_model(Path("roomy"), max_position_embeddings=2048)
    settings = {"model": model, "steps": 1, "groups_per_step": 1, "envs.0.eval_data": None}
    (record,) = skerry.train(recipe, settings).steps
    (failed,) = [value for name, value in record.metrics.items() if name.endswith("endings/failed")]
    assert failed == 0 and record.reward is not None


@pytest.mark.parametrize("age", [0, 1])
def test_raes_baselines_go_on_from_the_checkpoint(age):
    settings = {"envs.0.algorithm.type": "rae", "max_policy_age": age, "envs.0.eval_data": None}
    train("games.py:Duel", steps=1, **settings)
    history = RunStore(train("games.py:Duel", steps=3, **settings).run).history
    baselines = {"first": 0, "second": 0}
    for row in (row for step in (1, 2, 3) for row in history.rollouts(step)):
        assert row["advantage"] == pytest.approx(row["reward"] - baselines[row["agent"]])
        baselines[row["agent"]] += 0.05 * row["advantage"]
    assert min(baselines.values()) > 0.8


def test_whole_conversations_are_readable_in_mlflow(mlflow, mlflow_run, tmp_path):
    run = mlflow_run(train("games.py:Spelling", steps=1))
    for path in ["samples/step-000001.json", "evals/letters/step-000001.json"]:
        table = json.loads(Path(mlflow.download_artifacts(run.info.run_id, path, tmp_path)).read_text())
        row = dict(zip(table["columns"], table["data"][0], strict=True))
        speakers = [line for line in row["conversation"].split("\n") if not line.startswith(" ")]
        assert (
            speakers == ["user:", *["assistant:", "tool:"] * 3] and "    <|end|></s>" in row["conversation"]
        )
        assert (row["turns"], row["ending"], row["scores/environment"]) == (3, "max_turns", row["reward"])
    assert run.data.metrics["envs/letters/turns"] == 3


@pytest.mark.parametrize("failure", [RetriesUsedUp, UntrustedOutcome])
def test_secrlenv_trains_past_one_outage_and_nothing_of_a_terminal_step(failure, monkeypatch, mlflow_run):
    assignments = []

    class Faulty(ReferenceService):
        def respond(self, path, body):
            status, answer = super().respond(path, body)
            if "outcome" in answer:
                assignments.append(assignment := answer["outcome"]["assignment"])
                if assignment["step"] == 2:
                    return 200 if failure is UntrustedOutcome else 500, {}
                if (assignment["draw"], assignment["retry"]) == (1, 0):
                    return 500, {}
            return status, answer

    monkeypatch.setenv("SECRLENV_KEY", "k" * 32)
    with Faulty(Key(b"k" * 32)) as service:
        threading.Thread(target=service.serve_forever, args=[0.01], daemon=True).start()
        environment = {
            "type": "secrlenv",
            "url": f"http://127.0.0.1:{service.server_port}",
            "task_column": "answer",
        }
        model = save_model(Path("roomy"), max_position_embeddings=2048)
        with pytest.raises(failure) as caught:
            train(environment, **{"model": model, "envs.0.eval_data": None})
        service.shutdown()

    status = read_status(store := RunStore("runs/tiny"))
    assert (status.state, status.step, service.episodes) == ("failed", 1, {})
    assert (
        status.steps[0].metrics["secrlenv/replacement_attempts"] == 1 and status.steps[0].policy_version == 1
    )
    assert (
        json.loads((store.checkpoints.folder(1) / "progress.json").read_bytes())["cursors"]["letters"][
            "drawn"
        ]
        == 3
    )
    assert {(assignment["run"], assignment["attempt"]) for assignment in assignments} == {(status.id, 1)}
    assert caught.value.__cause__ is None and "secrlenv/nontrainable_groups" in status.error
    logged = mlflow_run(status).data.metrics
    assert {name: logged[name] for name in caught.value.counters} == caught.value.counters


def test_several_turns_train_on_services_and_two_ranks_as_in_one_process(monkeypatch):
    settings = {"sampling.top_k": 20, "envs.0.algorithm.type": "echo"}
    expected = train("games.py:Spelling", **settings)
    monkeypatch.setattr("skerry.flows.train.Deployments", ProcessLauncher)
    settings |= {"name": "pools", "placement.type": "pools", "trainer.devices": 2}
    for record, wanted in zip(train("games.py:Spelling", **settings).steps, expected.steps, strict=True):
        assert record.reward == wanted.reward and record.mismatch_kl < 1e-6
        assert record.metrics["grad_norm"] == pytest.approx(wanted.metrics["grad_norm"], rel=1e-3)

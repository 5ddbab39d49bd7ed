"""Scoring the policy on held-out tasks."""

from dataclasses import asdict, astuple
from importlib.metadata import version
from typing import Any

from prefect import task

from skerry.concurrency import gather
from skerry.envs.evaluation import Replay, evaluate_env
from skerry.episodes import Client, Completion, Request
from skerry.hashing import digest
from skerry.records import EvalRecord
from skerry.run.run import Run
from skerry.tasks.policies import HOURS, NEVER_CACHED, retried
from skerry.tasks.references import PolicyRef


@task(task_run_name="evaluate-{policy.step}", timeout_seconds=12 * HOURS, **retried(2, 10), **NEVER_CACHED)
def evaluate(run: Run, policy: PolicyRef) -> list[EvalRecord]:
    results = []
    for env in run.plan.envs.values():
        if env.eval_tasks:
            client = _base_model_client(run, env.name) if policy.step == 0 else run.engine
            results.append(run.runtime.wait(evaluate_env(env, client, run.config.eval, policy.step)))
    records = [record for record, _ in results]
    run.record_evaluation(records, [group for _, groups in results for group in groups])
    return records


def _base_model_client(run: Run, env: str) -> Client:
    """Runs that start from one model share its completions. Their rewards are computed anew."""
    requests = _eval_requests(run, env)
    decisive = [version("skerry"), version("transformers"), run.plan.inference.model_dump()]
    key = digest(
        "completions", [run.runtime.call(run.trainer.policy.fingerprint), decisive, *map(astuple, requests)]
    )
    completions = [Completion(**fields) for fields in sample_base_model(run, env, key)]
    return Replay(dict(zip(requests, completions, strict=True)), run.engine)


@task(
    task_run_name="sample-base-model-{env}",
    retries=0,
    cache_key_fn=lambda _, parameters: parameters["key"],
    persist_result=True,
    result_serializer="json",
)
def sample_base_model(run: Run, env: str, key: str) -> list[dict[str, Any]]:
    return list(map(asdict, run.runtime.wait(gather(map(run.engine.generate, _eval_requests(run, env))))))


def _eval_requests(run: Run, name: str) -> list[Request]:
    env = run.plan.envs[name]
    return [request for index in range(len(env.eval_tasks)) for request in env.eval_requests(index)]

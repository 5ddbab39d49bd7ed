"""Scoring the policy on held-out tasks."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any

from prefect import task
from prefect.transactions import CommitMode, transaction

from skerry.concurrency import gather
from skerry.envs.evaluation import Replay, evaluate_env
from skerry.episodes import Client, Completion, Request
from skerry.hashing import digest
from skerry.records import EvalRecord
from skerry.run.run import Run
from skerry.storage.location import Location
from skerry.storage.locks import in_turn
from skerry.store.cache import shared_cache
from skerry.tasks.policies import HOURS, NEVER_CACHED, retried
from skerry.tasks.references import PolicyRef


@task(task_run_name="evaluate-{policy.step}", timeout_seconds=12 * HOURS, **retried(2, 10), **NEVER_CACHED)
def evaluate(run: Run, policy: PolicyRef) -> list[EvalRecord]:
    results = []
    for env in run.plan.envs.values():
        if env.eval_tasks:
            is_base = policy.step == policy.version == 0  # an island may start from later weights
            client = _base_model_client(run, env.name) if is_base else run.engine
            results.append(run.runtime.wait(evaluate_env(env, client, run.config.eval, policy.step)))
    records = [record for record, _ in results]
    run.record_evaluation(records, [group for _, groups in results for group in groups])
    return records


def _base_model_client(run: Run, env: str) -> Client:
    """Runs that start from one model share its completions. Their rewards are computed anew."""
    requests, cache = _eval_requests(run, env), shared_cache(run.config)
    fingerprint = run.runtime.wait(run.placement.fingerprint(run.plan.model))
    # A greedy completion does not depend on its seed, so runs with other seeds share it too.
    decisive = [astuple(request if request.temperature else replace(request, seed=0)) for request in requests]
    key = digest("completions", [fingerprint, *decisive])
    # Of trials that start together, one samples. A task inside another would store its result only later.
    with (
        in_turn(cache / "turns" / key),
        _result_storage(cache, key) as folder,
        transaction(commit_mode=CommitMode.EAGER),
    ):
        sample = sample_base_model.with_options(result_storage=folder)
        completions = [Completion(**fields) for fields in sample(run, env, key)]
    return Replay(dict(zip(requests, completions, strict=True)), run.engine)


@contextmanager
def _result_storage(cache: Location, key: str) -> Iterator[Path]:
    """Prefect's own way to S3 is a block, which needs its server and waits out no outage."""
    if not cache.is_remote:
        yield Path(cache)
        return
    with tempfile.TemporaryDirectory(prefix="skerry-") as scratch:
        copy, stored = Path(scratch, key), None
        with suppress(FileNotFoundError):
            copy.write_bytes(stored := (cache / key).read_bytes())
        yield Path(scratch)
        if copy.exists() and copy.read_bytes() != stored:
            (cache / key).write_bytes(copy.read_bytes())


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

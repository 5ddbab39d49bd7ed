"""The text that `check`, `eval`, `status` and `audit` print."""

from collections.abc import Sequence
from textwrap import indent
from typing import TYPE_CHECKING, Any

from skerry.episodes import Group
from skerry.monitors.rounds import describe_outcome, describe_round
from skerry.monitors.trials import describe_best, describe_trial
from skerry.records import EvalRecord

if TYPE_CHECKING:
    from skerry.run.check import CheckReport
    from skerry.store.islands_status import IslandsStatus
    from skerry.store.status import Status
    from skerry.store.sweep_store import SweepStatus
    from skerry.sync.audit import Audit

Evaluation = Sequence[tuple[EvalRecord, list[Group]]]

_SHOWN_STEPS = 10


def describe_check(report: "CheckReport") -> str:
    sizes = report.memory
    estimates = {f"in {report.dtype} on {report.device}": sizes}
    if report.device == "cpu":
        estimates["in bfloat16 on one GPU"] = report.gpu_memory
    lines = [
        f"model {report.model}, sampled by {report.inference}",
        f"  {sizes.parameters / 1e6:,.1f}M parameters; {sizes.trained_parameters / 1e6:,.1f}M are trained",
        *(
            f"  memory {where}: about {m.total_gb:.1f} GB (weights and optimizer {m.state_gb:.1f}, "
            f"activations {m.activations_gb:.1f}, sampler {m.sampler_gb:.1f}, frozen {m.frozen_gb:.1f})"
            for where, m in estimates.items()
        ),
        f"  a checkpoint: {sizes.checkpoint_gb:.2f} GB",
    ]
    for env in report.envs:
        lines += [
            f"env {env.name}: {env.train_rows} train rows, {env.eval_rows} eval rows, "
            f"{env.overlap} eval prompts also in train, {sum(env.too_long.values())} skipped as too long",
            "  prompt tokens: " + ", ".join(f"{name} {value:g}" for name, value in env.prompt_tokens.items()),
            "  first prompt:",
            indent(env.rendered_prompt.rstrip("\n"), "  | ", lambda _: True),
            *(f"  {t.reward} on {t.completion!r}: {t.error or _number(t.score)}" for t in env.trials),
        ]
    return "\n".join([*lines, f"spec {report.spec_sha256}", "The config is fine."])


def evaluation_json(results: Evaluation, with_samples: bool) -> dict[str, Any]:
    return {
        "evals": [
            record.model_dump(exclude={"step"}) | ({"samples": _samples(groups)} if with_samples else {})
            for record, groups in results
        ]
    }


def describe_evaluation(results: Evaluation, with_samples: bool) -> str:
    lines = []
    for record, groups in results:
        for sample in _samples(groups) if with_samples else []:
            scores = [f"{name} {_number(score)}" for name, score in sample["scores"].items()]
            scores += [f"{name} {error}" for name, error in sample["errors"].items()]
            lines += [
                f"prompt:     {sample['prompt']!r}",
                f"completion: {sample['completion']!r}",
                f"reward:     {_number(sample['reward'])} ({', '.join(scores)})",
                "",
            ]
        lines.append(str(record))
    return "\n".join(lines)


def describe_status(status: "Status") -> str:
    lines = [f"{status.run}: {status.state} at step {status.step}"]
    lines += [f"error: {status.error}"] if status.error else []
    if status.steps:
        lines.append(f"{'step':>6} {'reward':>8} {'seconds':>8} {'tokens':>8} {'mismatch_kl':>12}")
    for record in status.steps[-_SHOWN_STEPS:]:
        lines.append(
            f"{record.step:>6} {_number(record.reward):>8} {record.seconds:>8.1f} "
            f"{record.completion_tokens:>8} {_number(record.mismatch_kl, '.1e'):>12}"
        )
    lines += [f"eval at step {record.step}, {record}" for record in status.evals]
    lines.append(f"checkpoints: {', '.join(map(str, status.checkpoints)) or 'none'}")
    return "\n".join([*lines, f"model: {status.model_uri or 'not exported yet'}"])


def describe_sweep(status: "SweepStatus") -> str:
    trials = [describe_trial(trial, status.objective) for trial in status.trials]
    state = "running" if status.is_running else "not running"
    return "\n".join([f"{status.sweep}: a sweep, {state}", *trials, describe_best(status)])


def describe_islands(status: "IslandsStatus") -> str:
    return "\n".join([*map(describe_round, status.rounds[-_SHOWN_STEPS:]), describe_outcome(status)])


def describe_audit(audit: "Audit") -> str:
    if audit.problem:
        return f"Round {audit.wrong_round} is wrong: {audit.problem}"
    recomputed = ", ".join(map(str, audit.recomputed)) or "none"
    return f"The hash chain holds over {audit.rounds} records. Rounds recomputed: {recomputed}."


def _samples(groups: Sequence[Group]) -> list[dict[str, Any]]:
    return [
        {
            "prompt": g.task.prompt,
            "completion": e.text,
            "reward": e.reward,
            "scores": e.scores,
            "errors": e.errors,
        }
        for g in groups
        for e in g.episodes
    ]


def _number(value: float | None, style: str = ".3f") -> str:
    return "none" if value is None else format(value, style)

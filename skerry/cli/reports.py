"""The text that `check`, `eval` and `audit` print."""

from collections.abc import Sequence
from textwrap import indent
from typing import TYPE_CHECKING, Any

from skerry.cli.curve import figure
from skerry.episodes import Group
from skerry.records import EvalRecord
from skerry.terminal import one_line, printable

if TYPE_CHECKING:
    from skerry.run.check import CheckReport
    from skerry.sync.audit import Audit

Evaluation = Sequence[tuple[EvalRecord, list[Group]]]


def describe_check(report: "CheckReport") -> str:
    sizes = report.memory
    estimates = {f"in {report.dtype} on {report.device}": sizes}
    if report.device == "cpu":
        estimates["in bfloat16 on one GPU"] = report.gpu_memory
    lines = [
        f"model {one_line(report.model)}, sampled by {report.inference}",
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
            indent(printable(env.rendered_prompt).rstrip("\n"), "  | ", lambda _: True),
            *(
                one_line(f"  {t.reward} on {t.completion!r}: {t.error or figure(t.score)}")
                for t in env.trials
            ),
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
            scores = [f"{name} {figure(score)}" for name, score in sample["scores"].items()]
            scores += [f"{name} {error}" for name, error in sample["errors"].items()]
            lines += [
                f"prompt:     {sample['prompt']!r}",
                f"completion: {sample['completion']!r}",
                f"reward:     {figure(sample['reward'])} ({one_line(', '.join(scores))})",
                "",
            ]
        lines.append(str(record))
    return "\n".join(lines)


def describe_audit(audit: "Audit") -> str:
    if audit.problem:
        return f"Round {audit.wrong_round} is wrong: {one_line(audit.problem)}"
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

"""Summing a step up."""

from collections import Counter
from itertools import chain, compress
from statistics import fmean

from skerry.envs.metrics import group_metrics
from skerry.records import StepRecord
from skerry.run.batch import Batch
from skerry.trainer.trainer import Update


def step_record(step: int, batch: Batch, update: Update, timings: dict[str, float]) -> StepRecord:
    groups = batch.groups
    samples = [sample for group in groups for sample in group.samples]
    rewards = [reward for group in groups for _, reward in group.scored]
    metrics = update.metrics | timings | batch.counters | {"groups/kept": len(batch.kept)}
    if logprobs := [value for s in samples for value in compress(s.sampler_logprobs, s.sampled)]:
        metrics["entropy"] = -fmean(logprobs)
    both = [compress(zip(s.sampler_logprobs, s.ref_logprobs or (), strict=False), s.sampled) for s in samples]
    if pairs := list(chain(*both)):
        metrics["ref_kl"] = fmean(ours - theirs for ours, theirs in pairs)
    metrics |= Counter(f"groups/{group.rejected_by}" for group in groups if group.rejected_by)
    for env in dict.fromkeys(group.draw.env for group in groups):
        of_env = group_metrics([group for group in groups if group.draw.env == env])
        metrics |= {f"envs/{env}/{name}": value for name, value in of_env.items()}
    return StepRecord(
        step=step,
        reward=fmean(rewards) if rewards else None,
        seconds=sum(timings.values()),
        completion_tokens=sum(sum(sample.sampled) for sample in samples),
        mismatch_kl=update.mismatch_kl,
        policy_version=update.version,
        metrics=metrics,
    )

"""A run of islands in words."""

from skerry.store.islands_status import IslandsStatus, RoundSummary
from skerry.terminal import one_line


def describe_round(round: RoundSummary) -> str:
    islands = []
    for name, step in round.steps.items():
        notes = [f"reward {round.rewards[name][step]:.3f}"] if step in round.rewards[name] else []
        notes += [f"waited {round.waits[name]:.1f} s", *["too stale"] * (name in round.too_stale)]
        islands.append(f"{name} at step {step} ({', '.join(notes)})")
    sizes = f"{sum(round.pushed_bytes.values()) / 1e6:,.1f} MB in, {round.broadcast_bytes / 1e6:,.1f} MB out"
    return f"round {round.round}: {', '.join(islands)}; {sizes}"


def describe_outcome(status: IslandsStatus) -> str:
    lines = [f"{status.run}: {status.state} at round {status.round} ({status.mode})"]
    lines += [f"error: {status.error}"] if status.error else []
    for island in status.islands:
        lines.append(
            f"  island {island.name}: {island.state or 'has not joined'}, merged through step {island.step}"
        )
    for name, env in dict.fromkeys((record.island, record.env) for record in status.evals):
        first, *later = [
            f"{e.reward:.3f} (round {e.round})" for e in status.evals if (e.island, e.env) == (name, env)
        ]
        lines.append(f"  global model on {name}'s {env}: held-out reward {' -> '.join([first, *later[-1:]])}")
    lines += [f"  rejected push {id}: {reason}" for id, reason in status.rejected.items()]
    lines += [f"  Model: {status.model_uri or 'not exported yet'}"]
    return "\n".join(map(one_line, lines))  # other sites write these names and errors

"""Each loss's gradient against its derivative, worked out by hand for one token."""

import random
from math import exp, log

import pytest
import torch
from pydantic import TypeAdapter

from skerry.algorithms.objective import Objective
from skerry.config.learning import LossConfig
from skerry.episodes import Sample

# From the advantage, the ratio and the shift in probability.
DERIVATIVES = {
    "ipo": lambda a, r, d: -a * r * (abs(d) <= 0.3),
    "dppo": lambda a, r, d: 0 if (a > 0 and d > 0.2) or (a <= 0 and d < -0.2) else -a * r,
    "icepop": lambda a, r, d: -a * r * (0.2 <= r <= 5),
    "clip": lambda a, r, d: 0 if (a > 0 and r > 1.28) or (a < 0 and r < 0.8) else -a * r,
    "sao": lambda a, r, d: -a * r * (0.2 < r < 4),
    "cispo": lambda a, r, d: -a * min(r, 5),
}


def gradient(samples, logprobs, start=None, split=False, **loss):
    objective = Objective(TypeAdapter(LossConfig).validate_python({"type": "ipo"} | loss))
    logprobs, counts = torch.tensor(logprobs, requires_grad=True), objective.count(samples)
    if split:
        parts = logprobs.split([len(sample.completion) for sample in samples])
        total = sum(objective.share([s], part, counts) for s, part in zip(samples, parts, strict=True))
    else:
        total = objective.share(samples, logprobs, counts, start and torch.tensor(start))
    total.backward()
    assert total.isfinite()
    return logprobs.grad.tolist()


def sample(sampler_logprobs, advantage=0.0, **streams):
    count = len(sampler_logprobs)
    streams = {"advantages": [advantage] * count, "weights": {"rl": [1.0] * count}} | streams
    return Sample((0,), [3] * count, sampler_logprobs, 1.0, **streams)


@pytest.mark.parametrize("name", DERIVATIVES)
def test_token_losses_with_dropped_tokens_still_counted(name):
    draw = random.Random(0)
    tokens = [(draw.uniform(-2, 2), draw.uniform(0.01, 1), draw.uniform(0.01, 1)) for _ in range(300)]
    found = gradient([sample([log(s)], a) for a, s, _ in tokens], [log(p) for *_, p in tokens], type=name)
    expected = [DERIVATIVES[name](a, p / s, p - s) / 300 for a, s, p in tokens]
    assert found == pytest.approx(expected, rel=1e-4)
    assert expected != pytest.approx([-a * p / s / 300 for a, s, p in tokens])


@pytest.mark.parametrize("split", [False, True])
def test_gspo_takes_one_ratio_a_sample_and_averages_by_sample(split):
    samples = [sample([-1.0] * 2, 2.0), sample([-1.0] * 4, -1.0), sample([-1.0], 1.0)]
    found = gradient(samples, [-0.5, -1.7, -0.9, -1.0, -1.0, -0.7, -0.99], split=split, type="gspo")
    assert found == pytest.approx([-2 * exp(-0.1) / 2 / 3] * 2 + [exp(0.1) / 4 / 3] * 4 + [0], rel=1e-5)


def test_the_kl_options():
    found = gradient([sample([-1.0, -2.0])], [-1.5, -1.0], start=[-1.0, -3.0], kl_tau=0.1, kl_beta=0.3)
    expected = [(0.2 * delta + 0.3 * (1 - exp(gap))) / 2 for delta, gap in [(-0.5, 0.5), (1, -2)]]
    assert found == pytest.approx(expected, rel=1e-5)


def test_a_users_own_loss(tmp_path):
    (tmp_path / "mine.py").write_text("def loss(tokens, k): return -k * tokens.advantages * tokens.logprobs")
    settings = {"type": "custom", "import_path": f"{tmp_path}/mine.py:loss", "args": {"k": 3}}
    assert gradient([sample([-1.0, -1.0], 2.0)], [-1.0, -4.0], **settings) == [-3, -3]


def test_each_component_has_its_own_count():
    samples = [
        sample([-1.0, -1.0], 3.0, weights={"rl": [1.0, 0.0], "ce": [0.1, 0.1]}),
        sample([-1.0, -0.1], ref_logprobs=[-2.0, -2.0], weights={"ref_kl": [1.0, 1.0]}),
    ]
    reverse_kl = [(1.1 * exp(0.1) + 0.002 * 0.1) / 2, 0.002 * -0.9 / 2]
    assert gradient(samples, [-1.0, -1.0, -0.9, -1.0]) == pytest.approx([-3.05, -0.05, *reverse_kl], rel=1e-5)


@pytest.mark.parametrize("name", [*DERIVATIVES, "gspo"])
@pytest.mark.parametrize("weight", [1.0, 0.0])
@pytest.mark.parametrize("logprob", [-0.01, -5.0])  # outside and inside ipo's trust region
def test_a_huge_log_ratio_gives_a_finite_gradient(name, weight, logprob):
    one = sample([logprob - 200, -1.0], -1.0, weights={"rl": [weight, 1.0]})
    found = gradient([one], [logprob, -1.0], type=name)
    assert max(map(abs, found)) < 10
    assert weight or found == pytest.approx([0, 1])


@pytest.mark.parametrize("weight", [1.0, 0.0])
@pytest.mark.parametrize("logprob", [-0.01, -200.01])
def test_a_huge_gap_gives_a_finite_gradient_in_each_kl_term_too(weight, logprob):
    other = [-200.02 - logprob, -1.0]  # 200 below it, or 200 above
    weights = {"rl": [weight, 1.0], "ref_kl": [weight, 1.0]}
    one = sample(other, -1.0, ref_logprobs=other, weights=weights)
    found = gradient([one], [logprob, -1.0], start=other, kl_tau=0.1, kl_beta=0.1)
    assert torch.tensor(found).square().sum().isfinite()
    assert (found[0] != 0) == bool(weight)

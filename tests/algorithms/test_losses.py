from math import exp, log

import pytest
import torch

from skerry.algorithms.losses import count_tokens, loss_share
from skerry.config.schema import IpoConfig
from skerry.episodes import Sample


def gradient(samples, logprobs):
    logprobs = torch.tensor(logprobs, requires_grad=True)
    loss, _ = loss_share(samples, logprobs, count_tokens(samples), IpoConfig())
    loss.backward()
    assert loss.isfinite()
    return logprobs.grad.tolist()


def sample(sampler_logprobs, **streams):
    return Sample((0,), [3] * len(sampler_logprobs), sampler_logprobs, 1.0, **streams)


def test_ipo_drops_tokens_that_moved_too_far_but_still_counts_them():
    one = sample([log(0.5)] * 4, advantages=[2.0, -1.0, 2.0, -1.0], weights={"rl": [1.0] * 4})
    found = gradient([one], [log(0.6), log(0.25), log(0.85), log(0.15)])
    assert found == pytest.approx([-2 * 1.2 / 4, 0.5 / 4, 0, 0])


def test_each_component_has_its_own_count():
    samples = [
        sample([-1.0, -1.0], advantages=[3.0, 3.0], weights={"rl": [1.0, 0.0], "ce": [0.1, 0.1]}),
        sample([-1.0, -0.1], ref_logprobs=[-2.0, -2.0], weights={"ref_kl": [1.0, 1.0]}),
    ]
    reverse_kl = [(1.1 * exp(0.1) + 0.002 * 0.1) / 2, 0.002 * -0.9 / 2]
    assert gradient(samples, [-1.0, -1.0, -0.9, -1.0]) == pytest.approx([-3.05, -0.05, *reverse_kl], rel=1e-5)


@pytest.mark.parametrize("weight", [1.0, 0.0])
@pytest.mark.parametrize("logprob", [-0.01, -5.0])  # outside and inside the trust region
def test_a_huge_log_ratio_gives_a_finite_gradient(weight, logprob):
    one = sample([logprob - 200, -1.0], advantages=[1.0, 1.0], weights={"rl": [weight, 1.0]})
    assert gradient([one], [logprob, -1.0]) == pytest.approx([0, -1 / (1 + weight)])

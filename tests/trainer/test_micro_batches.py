import torch
from tiny import count_tokens, make_policy, make_requests, make_samples, make_trainer

from skerry.model.logprobs import micro_batches


def test_gradients_are_equal_over_one_two_and_four_micro_batches():
    policy = make_policy(vocab_size=12)
    samples = make_samples(policy, make_requests(lengths=(9, 14, 20, 31)))
    limits = {len(micro_batches(policy, samples, limit)): limit for limit in range(1, 400)}
    gradients = []
    for count in (1, 2, 4):
        trainer = make_trainer(policy, micro_batch_tokens=limits[count])
        trainer.backward(samples, count_tokens(samples))
        gradients.append(torch.cat([master.grad.flatten() for master in trainer.optimizer.masters.values()]))
    assert gradients[0].norm() > 0.01
    for other in gradients[1:]:
        assert (other - gradients[0]).norm() < 1e-5 * gradients[0].norm()

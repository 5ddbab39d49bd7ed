"""Trains the quickstart in bfloat16 at lr 1e-6, and measures what each publish moves to a replica."""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch

from skerry.concurrency import gather
from skerry.config.load import load_config
from skerry.episodes import Draw
from skerry.hosts.host import Host
from skerry.run.plan import Plan
from skerry.run.runtime import Runtime
from skerry.services.duties import HostDuties


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    settings = {"trainer.dtype": "bfloat16", "optimizer.lr": 1e-6, "inference.type": "local"}
    plan = Plan(load_config("quickstart", settings))
    with closing(Runtime()) as runtime, tempfile.TemporaryDirectory() as store:
        trainer, replica = (
            Host(plan, runtime.compute, samples=False),
            Host(plan, runtime.compute, trains=False),
        )
        runtime.wait(gather([trainer.start(None), replica.start(None), plan.setup(replica)]))
        sender, receiver = (HostDuties(host, plan, runtime.compute) for host in (trainer, replica))
        sizes = []
        for step in range(options.steps + 1):
            began, where = time.perf_counter(), str(Path(store, str(step)))
            sizes.append(runtime.wait(sender.call("send", {"target": where})))
            assert not runtime.wait(receiver.call("receive", {"version": trainer.version, "source": where}))
            seconds = time.perf_counter() - began
            models = (trainer.learner.trainer.policy.module, replica.sampler._policy.module)
            pairs = zip(*(model.parameters() for model in models), strict=True)
            is_same = all(torch.equal(a.view(torch.int16), b.view(torch.int16)) for a, b in pairs)
            print(
                f"{step}: {sizes[-1]:,} bytes, 1/{sizes[0] / sizes[-1]:.0f}, {seconds:.1f} s, same: {is_same}"
            )
            draws = [Draw("words", number, number) for number in range(4 * step, 4 * step + 4)]
            groups = runtime.wait(gather(plan.envs["words"].rollout(d, replica.sampler, step) for d in draws))
            samples = [sample for group in groups for sample in group.samples]
            runtime.call(trainer.step, samples, plan.objective.count(samples), 1e-6)
        runtime.wait(gather([plan.aclose(), trainer.aclose(), replica.aclose()]))


if __name__ == "__main__":
    main()

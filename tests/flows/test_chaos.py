import os
from contextlib import ExitStack

import pytest
from chaos import KINDS, Chaos

SEED, FAULTS = int(os.environ.get("CHAOS_SEED", 0)), int(os.environ.get("CHAOS_FAULTS", 12))


@pytest.mark.slow
def test_runs_under_random_faults_end_as_an_unbroken_one_does(project, bucket, moto_url, prefect_url):
    with ExitStack() as stack:
        chaos = Chaos(stack, project, bucket, moto_url, prefect_url)
        chaos.run(SEED, FAULTS)
    print(f"{chaos.fired.total()} faults in {chaos.starts} starts of {chaos.runs} runs: {dict(chaos.fired)}")
    assert not chaos.failures
    assert (chaos.fired.total(), set(chaos.fired)) == (FAULTS, set(KINDS[:FAULTS]))

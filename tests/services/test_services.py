"""Whole runs on services that are this process's children, laid out as they would be on pools."""

import os
import signal
from contextlib import closing
from pathlib import Path

import httpx
import psutil
import pytest
from tiny import save_model, wait_for

import skerry
from skerry.config.load import load_config
from skerry.jobs.job import JobState
from skerry.monitors.console import ConsoleMonitor
from skerry.run.evaluate import evaluate_config
from skerry.run.plan import Plan
from skerry.run.runtime import Runtime
from skerry.services import fleet
from skerry.services.access import authorization
from skerry.services.dispatched import Dispatched
from skerry.services.fleet import ProcessLauncher
from skerry.services.service import Service
from skerry.storage.location import Location
from skerry.store.run_store import RunStore

pytestmark = pytest.mark.usefixtures("project", "prefect")

POOLS = ["placement.type=pools", "placement.lost_seconds=8"]


@pytest.fixture(autouse=True)
def no_workers(monkeypatch):
    monkeypatch.setattr("skerry.flows.train.Deployments", ProcessLauncher)
    yield
    assert not services()


@pytest.fixture
def after_step(monkeypatch):
    """Actions by step, each taken once."""
    actions, real = {}, ConsoleMonitor.log_step
    monkeypatch.setattr(
        ConsoleMonitor, "log_step", lambda self, r: (real(self, r), actions.pop(r.step, lambda: None)())
    )
    yield actions
    assert not actions


def services(name=""):
    found = [p for p in psutil.Process().children(recursive=True) if p.status() != psutil.STATUS_ZOMBIE]
    return [p for p in found if "skerry.services.main" in p.cmdline() and f"/{name}" in p.cmdline()[4]]


def train(*overrides):
    return skerry.train("config.toml", overrides)


def rewards(status):
    return [record.reward for record in [*status.steps, *status.evals]]


@pytest.mark.slow
def test_replicas_share_the_load_and_a_dead_and_a_frozen_one_are_replaced(after_step, monkeypatch):
    expected, calls, real = train("name=embedded", "steps=5"), [], Service.call
    monkeypatch.setattr(
        Service, "call", lambda s, c, m, **a: (calls.append((s.name, m)), real(s, c, m, **a))[1]
    )
    monkeypatch.setattr("skerry.hosts.training.load_policy", None)  # the driver loads no weights
    after_step[1] = lambda: services("inference-0")[0].kill()
    after_step[2] = lambda: services("inference-1")[0].suspend()
    status = train(*POOLS, "placement.inference.replicas=2", "steps=5")
    assert rewards(status) == rewards(expected) and all(r.mismatch_kl < 1e-9 for r in status.steps)
    assert ("trainer-0", "send_whole") in calls and RunStore(status.run).last_attempt().number == 1
    assert not list(Path(status.run).glob("services/*"))


@pytest.mark.slow
def test_a_lost_trainer_resumes_on_its_checkpoint_and_then_on_two_ranks_and_one(after_step, bucket):
    settings = [f"store={bucket}", "checkpoint.every_steps=2", "steps=3"]
    expected = train("name=embedded", "steps=6")
    after_step[3] = lambda: services("trainer-0")[0].kill()
    status = train("placement.type=colocated", *settings)
    assert RunStore(status.run).last_attempt().number == 2 and [r.step for r in status.steps] == [1, 2, 3]
    after_step[4] = lambda: len(services("trainer-0")) == 2 or pytest.fail("not two ranks")
    train(*settings, "trainer.devices=2", "steps=5")
    status = train(*settings, "steps=6")
    assert [r.reward for r in status.steps] == [r.reward for r in expected.steps]
    norms = [[r.metrics["grad_norm"] for r in run.steps] for run in (status, expected)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)


@pytest.mark.slow
def test_a_teacher_gets_a_service_and_overlap_and_lora_work_on_pools(project, monkeypatch, after_step):
    save_model(project / "teacher", seed=1)
    settings = ["envs.0.algorithm={type = 'opd', teacher = {model = 'teacher'}}", "lora.rank=2"]
    expected = train("name=embedded", *settings)
    monkeypatch.setattr("skerry.inference.frozen_host.load_policy", None)
    after_step[1] = lambda: services("frozen-0") or pytest.fail("no service")
    status = train(*POOLS, *settings, "max_policy_age=1")
    assert status.steps[0].metrics["ref_kl"] == pytest.approx(expected.steps[0].metrics["ref_kl"], rel=1e-4)
    assert [record.metrics["policy_age"] for record in status.steps] == [0, 1, 1, 1]


def test_an_evaluation_gets_an_inference_service(monkeypatch):
    ((expected, _),) = evaluate_config(load_config("config.toml"))
    monkeypatch.setattr("skerry.hosts.host.load_policy", None)
    ((record, _),) = evaluate_config(load_config("config.toml", POOLS), pools=ProcessLauncher())
    assert record == expected


@pytest.mark.slow
def test_an_error_on_one_rank_ends_the_run_with_its_own_message():
    Path("loss.py").write_text(
        "import sys\ndef loss(t):\n    assert sys.argv[2:] != ['1'], 'not here'\n    return t.logprobs"
    )
    with pytest.raises(skerry.UserError, match="loss 'loss' raised AssertionError: not here"):
        train("trainer.devices=2", "loss={type = 'custom', import_path = 'loss.py:loss'}")
    assert RunStore("runs/tiny").last_attempt().number == 1


@pytest.mark.slow
def test_a_signal_saves_the_last_whole_step_through_the_service(after_step):
    after_step[3] = lambda: os.kill(os.getpid(), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train("placement.type=colocated")
    assert RunStore("runs/tiny").checkpoints.steps() == [3]


def test_without_the_token_no_route_answers_and_vllm_is_out_of_reach(vllm_executable, vllm_model, tmp_path):
    vllm = [f"model={vllm_model}", "inference.type=vllm", f"inference.executable={vllm_executable}"]
    plan = Plan(load_config("config.toml", [*POOLS, *vllm]))
    placement = Dispatched(plan, ProcessLauncher(), Location(tmp_path / "services"), "run/2")
    with closing(Runtime()) as runtime:
        try:
            runtime.wait(placement.start(None))
            runtime.wait(placement.publish())
            routes = ["call/1", "stop", "sample", "health", "collective_rpc", "pause", "v1/load_lora_adapter"]
            for service in placement._fleet.services.values():
                for token in ("", authorization("run/1"), authorization("other/2")):
                    for route in routes:
                        reply = httpx.post(
                            f"{service.contact.url}/{route}",
                            headers={"Authorization": token},
                            trust_env=False,
                        )
                        assert reply.status_code == 401
                reply = httpx.post(
                    f"{service.contact.url}/collective_rpc", headers=service.headers, trust_env=False
                )
                assert reply.status_code == 404
            processes = [p for service in services() for p in [service, *service.children(recursive=True)]]
            (server,) = [p for p in processes if "serve" in p.cmdline()]
            assert not [c for c in server.net_connections() if c.status == psutil.CONN_LISTEN]
            socket = Path(server.cmdline()[-1].removeprefix("--uds="))
            assert socket.is_socket() and socket.parent.stat().st_mode & 0o077 == 0
            doors = [
                c.laddr.ip for p in services() for c in p.net_connections() if c.status == psutil.CONN_LISTEN
            ]
            assert doors == ["127.0.0.1"] * 2
            assert (
                runtime.wait(
                    placement.sampler.generate(plan.envs["letters"].eval_requests(0)[0])
                ).policy_version
                == 0
            )

            for service in placement._fleet.services.values():
                service._stopping.set()  # the driver falls silent
            wait_for(
                lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes), 40
            )
        finally:
            runtime.wait(placement.aclose())


def test_a_run_that_gets_only_some_of_its_gpus_gives_them_back(monkeypatch):
    events = []

    class Queued:
        def state(self):
            return JobState("waiting")

        def stop(self, patience_seconds=0):
            events.append("withdrawn")

    class OneGpuAtFirst(ProcessLauncher):
        def start(self, name, role, settings, assignment):
            events.append((name, len(services("trainer"))))
            is_taken = role == "inference" and "withdrawn" not in events
            return Queued() if is_taken else super().start(name, role, settings, assignment)

    monkeypatch.setattr(fleet, "HOLD_SECONDS", 1)
    monkeypatch.setattr("skerry.flows.train.Deployments", OneGpuAtFirst)
    assert train(*POOLS, "steps=1").state == "finished"
    assert [event for event in events if event[0] == "trainer-0"] == [("trainer-0", 0)] * 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.nodes=2"], "needs placement.type = 'pools'"),
        (["placement.type=colocated", "placement.inference.replicas=2"], "has one sampler"),
        (
            ["placement.trainer.job_variables.env.HF_TOKEN=hf_123"],
            "set HF_TOKEN in the workers' environment$",
        ),
        (
            [*POOLS, "inference={type = 'vllm', executable = 'nowhere'}"],
            "inference-0 failed: .*'nowhere' was not found",
        ),
    ],
)
def test_a_placement_that_cannot_work_is_named(overrides, message):
    with pytest.raises(skerry.UserError, match=message):
        train(*overrides)

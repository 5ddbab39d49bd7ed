"""The job templates, as a real Prefect server stores them and Prefect's own workers fill them in."""

import pytest
from docker.constants import DEFAULT_DOCKER_API_VERSION
from docker.models.containers import _create_container_args
from prefect.exceptions import PrefectHTTPStatusError
from prefect.workers.process import ProcessWorker
from prefect_docker.worker import DockerWorker
from prefect_kubernetes.worker import KubernetesWorker

KINDS = ["process", "docker", "kubernetes"]
SECRETS = {
    "SKERRY_SECRET": "planted-skerry",
    "AWS_SECRET_ACCESS_KEY": "planted-aws",
    "HF_TOKEN": "planted-hub",
}
SIGTERM = "PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR"


@pytest.fixture(autouse=True)
def worker_environment(prefect, monkeypatch):
    for name, value in (SECRETS | {"JUDGE_KEY": "planted-judge", "SKERRY_STORE": "s3://bucket/runs"}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def container(render, monkeypatch):
    """The arguments of the request that would create the container."""
    # Prefect would ask an engine for its version.
    monkeypatch.setattr(DockerWorker.job_configuration, "get_extra_hosts", lambda *_: None)

    def create(**variables):
        worker = DockerWorker(work_pool_name="unused", test_mode=True)
        settings = worker._build_container_settings(None, render(DockerWorker, **variables))
        return _create_container_args(settings | {"version": DEFAULT_DOCKER_API_VERSION})

    return create


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gpus", [-1, "four"])
def test_the_server_refuses_a_bad_gpu_count(submit, kind, gpus):
    with pytest.raises(PrefectHTTPStatusError, match="gpus"):
        submit(kind, {"gpus": gpus})


@pytest.mark.parametrize("worker", [ProcessWorker, DockerWorker, KubernetesWorker])
def test_no_secret_reaches_prefect(render, prefect, worker):
    render(worker, gpus=4, env={"JUDGE_KEY": "{{ $JUDGE_KEY }}"})
    stored = [*prefect.read_work_pools(), *prefect.read_deployments(), *prefect.read_flow_runs()]
    text = "".join(item.model_dump_json() for item in stored)
    assert "$JUDGE_KEY" in text
    assert "planted" not in text


@pytest.mark.parametrize("variables", [{}, {"gpus": 0}, {"gpus": 4, "image": "mine:1"}])
def test_a_process_has_its_workers_environment_and_gpus(render, monkeypatch, variables):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    job = render(ProcessWorker, env={"MINE": "1"}, **variables)
    assert job.env.items() >= (SECRETS | {"CUDA_VISIBLE_DEVICES": "2,3", "MINE": "1"}).items()
    assert job.working_dir is None


@pytest.mark.parametrize(("variables", "count"), [({}, 0), ({"gpus": 0}, 0), ({"gpus": 4}, 4)])
def test_a_container_gets_gpus_shared_memory_and_a_cache(container, variables, count):
    created = container(**variables)
    host = created["host_config"]
    assert [(r["Count"], r["Capabilities"]) for r in host["DeviceRequests"]] == [(count, [["gpu"]])]
    assert host["ShmSize"] == 16 * 2**30
    assert host["Binds"] == ["skerry-cache:/cache"]
    assert "RestartPolicy" not in host
    assert (created["image"], created["command"]) == ("skerry:gpu", "prefect flow-run execute")


def test_a_container_gets_only_the_named_parts_of_its_workers_environment(container, prefect_url):
    environment = container()["environment"]
    expected = {
        "PREFECT_API_URL": prefect_url,
        "SKERRY_STORE": "s3://bucket/runs",
        "SKERRY_ADDRESS": "auto",
        "HF_HOME": "/cache/huggingface",
        "AWS_SESSION_TOKEN": "",
        SIGTERM: "relinquish",
    }
    assert environment.items() >= (SECRETS | expected).items()
    assert "JUDGE_KEY" not in environment


def test_a_users_variables_add_to_a_containers_settings(container):
    created = container(image="mine:1", networks=["team"], env={"JUDGE_KEY": "{{ $JUDGE_KEY }}"})
    assert (created["image"], created["host_config"]["NetworkMode"]) == ("mine:1", "team")
    assert created["environment"].items() >= (SECRETS | {"JUDGE_KEY": "planted-judge"}).items()


@pytest.mark.parametrize(("variables", "count"), [({}, 0), ({"gpus": 0}, 0), ({"gpus": 4}, 4)])
def test_a_pod_gets_gpus_shared_memory_and_a_cache(render, variables, count):
    pod = render(KubernetesWorker, **variables).job_manifest["spec"]["template"]["spec"]
    (job,) = pod["containers"]
    volumes = {volume.pop("name"): volume for volume in pod["volumes"]}
    assert job["resources"]["limits"] == {"nvidia.com/gpu": count}
    assert {mount["mountPath"]: volumes[mount["name"]] for mount in job["volumeMounts"]} == {
        "/cache": {"persistentVolumeClaim": {"claimName": "skerry-cache"}},
        "/scratch": {"emptyDir": {}},
        "/dev/shm": {"emptyDir": {"medium": "Memory", "sizeLimit": "16Gi"}},
    }


def test_a_pod_takes_secrets_by_reference_and_its_address_from_the_cluster(render):
    manifest = render(KubernetesWorker, env={"MINE": "1"}).job_manifest
    (job,) = manifest["spec"]["template"]["spec"]["containers"]
    environment = {entry["name"]: entry.get("value") or entry.get("valueFrom") for entry in job["env"]}
    assert job["envFrom"] == [{"configMapRef": {"name": "skerry"}}, {"secretRef": {"name": "skerry"}}]
    assert environment["SKERRY_ADDRESS"] == {"fieldRef": {"fieldPath": "status.podIP"}}
    assert (environment["MINE"], environment["TMPDIR"]) == ("1", "/scratch")
    assert "planted" not in str(manifest)


def test_neither_kubernetes_nor_prefect_starts_a_dead_pod_again(render):
    spec = render(KubernetesWorker).job_manifest["spec"]
    pod = spec["template"]["spec"]
    assert (spec["backoffLimit"], pod["restartPolicy"]) == (0, "Never")
    assert {"name": SIGTERM, "value": "relinquish"} in pod["containers"][0]["env"]


JOB = """
import time
from pathlib import Path
from prefect import flow

@flow
def main():
    try:
        Path({folder!r}, "started").touch()
        time.sleep(300)
    finally:
        time.sleep(2)
        Path({folder!r}, "saved").touch()
"""


def test_sigterm_leaves_a_job_time_to_save_and_then_fails_it(
    submit, template, programs, prefect, prefect_url
):
    """A container ends with its first process, so that one has to wait for the flow."""
    (programs.folder / "job.py").write_text(JOB.format(folder=str(programs.folder)))
    _, run = submit("docker", {})
    environment = {
        "PREFECT_API_URL": prefect_url,
        "PYTHONPATH": str(programs.folder),
        SIGTERM: template("docker")["job_configuration"]["env"][SIGTERM],
    }
    process = programs.start("job", ["prefect", "flow-run", "execute", str(run.id)], environment)
    programs.wait_for("job", (programs.folder / "started").exists)
    process.terminate()
    assert process.wait(60) == 1
    assert (programs.folder / "saved").exists()
    assert not prefect.read_flow_run(run.id).state.is_scheduled()

"""The manifests and the job template, on a real API server. It has no nodes, so no pod ever runs."""

import json
from types import SimpleNamespace

import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from prefect.states import Running
from prefect_kubernetes.worker import KubernetesWorker

JOB_LABEL = {"app.kubernetes.io/component": "skerry-job"}


@pytest.fixture(scope="module")
def cluster(tool, shared_programs, infra):
    programs, folder = shared_programs, shared_programs.folder
    etcd, peer = (f"http://127.0.0.1:{programs.free_port()}" for _ in range(2))
    port = programs.free_port()
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    (folder / "accounts.key").write_bytes(key)
    (folder / "tokens.csv").write_text("testing,admin,admin,system:masters\n")
    servers = {
        "etcd": f"--listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peer}",
        "kube-apiserver": f"""
            --etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
            --cert-dir=certificates --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
            --authorization-mode=RBAC --token-auth-file=tokens.csv --service-account-issuer=https://127.0.0.1
            --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
        """,
    }
    for name, flags in servers.items():
        programs.start(name, [tool(name), *flags.split()])

    def kubeconfig(name, token):
        server = {
            "server": f"https://127.0.0.1:{port}",
            "certificate-authority": str(folder / "certificates/apiserver.crt"),
        }
        context = {"cluster": "test", "user": name, "namespace": "skerry"}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": context}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": name, "user": {"token": token}}],
        }
        (folder / f"{name}.json").write_text(json.dumps(config))
        return str(folder / f"{name}.json")

    admin = kubeconfig("admin", "testing")

    def kubectl(*arguments, **options):
        return programs.run([tool("kubectl"), f"--kubeconfig={admin}", *arguments], **options)

    programs.wait_for("kube-apiserver", lambda: not kubectl("get", "--raw=/readyz", check=False).returncode)
    kubectl("apply", "--validate=strict", "--warnings-as-errors", "--kustomize", infra / "kubernetes")
    return SimpleNamespace(
        kubectl=kubectl,
        get=lambda *names: json.loads(kubectl("get", "--output=json", *names).stdout),
        worker_config=kubeconfig("worker", kubectl("create", "token", "skerry-worker").stdout.strip()),
    )


def dry_run(cluster, manifest):
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=json", "--filename=-"]
    return json.loads(cluster.kubectl("create", *flags, input=yaml.safe_dump(manifest)).stdout)


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {
            "gpus": 4,
            "memory_limit": "400Gi",
            "scratch_request": "200Gi",
            "cache_volume": {"name": "cache", "emptyDir": {}},
            "node_selector": {"gpu": "large"},
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        },
    ],
)
def test_the_api_server_admits_a_job_and_its_pod(cluster, render, variables):
    manifest = render(KubernetesWorker, **variables).job_manifest
    # Prefect demands these two in the pod's spec, where Kubernetes has no such fields and drops them.
    for field in ("parallelism", "completions"):
        del manifest["spec"]["template"]["spec"][field]
    spec = dry_run(cluster, manifest)["spec"]["template"]["spec"]
    pod = dry_run(cluster, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "job"}, "spec": spec})
    assert pod["spec"]["containers"][0]["resources"]["requests"]["nvidia.com/gpu"] == str(
        variables.get("gpus", 0)
    )
    assert [volume["name"] for volume in pod["spec"]["volumes"]] == ["cache", "scratch", "shm"]  # no token


def test_only_jobs_may_connect_to_jobs(cluster, render):
    policy = cluster.get("networkpolicy/skerry-jobs")["spec"]
    assert policy["podSelector"] == {"matchLabels": JOB_LABEL}
    assert policy["ingress"] == [{"from": [{"podSelector": {"matchLabels": JOB_LABEL}}]}]
    labels = render(KubernetesWorker).job_manifest["spec"]["template"]["metadata"]["labels"]
    assert labels.items() >= JOB_LABEL.items()


@pytest.mark.parametrize(
    ("account", "action", "answer"),
    [("worker", "get pods", "yes"), ("worker", "get secrets", "no"), ("job", "create jobs", "no")],
)
def test_accounts_may_do_only_their_work(cluster, account, action, answer):
    user = f"--as=system:serviceaccount:skerry:skerry-{account}"
    assert cluster.kubectl("auth", "can-i", *action.split(), user, check=False).stdout.strip() == answer


def test_a_worker_with_its_role_submits_a_job_and_reports_its_failure(
    cluster, submit, programs, prefect, prefect_url
):
    pool, run = submit("kubernetes", {"gpus": 4})
    _, worker = cluster.get("deployment/skerry-workers")["spec"]["template"]["spec"]["containers"]
    references = {
        "PREFECT_API_URL": prefect_url,
        "PREFECT_API_AUTH_STRING": "admin:planted",
        "PREFECT_API_KEY": "planted",
        "PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES": "skerry",
    }
    environment = {entry["name"]: entry.get("value") or references[entry["name"]] for entry in worker["env"]}
    command = [word.replace("skerry-gpu", pool.name) for word in worker["args"]]
    programs.start("worker", command, environment | {"KUBECONFIG": cluster.worker_config})

    (job,) = programs.wait_for("worker", lambda: cluster.get("jobs")["items"])
    assert job["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "4"}
    assert "planted" not in json.dumps(job)

    programs.wait_for("worker", lambda: prefect.read_flow_run(run.id).infrastructure_pid)
    prefect.set_flow_run_state(run.id, Running(), force=True)
    failed = ["--subresource=status", "--type=merge", '--patch={"status": {"failed": 1}}']
    cluster.kubectl("patch", "job", job["metadata"]["name"], *failed)
    programs.wait_for("worker", lambda: prefect.read_flow_run(run.id).state.is_crashed())
    assert "forbidden" not in programs.log("worker").lower()

"""The compose file as Compose reads it, and its servers' commands run without containers."""

import json
import re
from pathlib import Path

import boto3
import httpx
import pytest
from botocore.exceptions import ClientError
from cluster import postgres_user

SECRETS = {
    "POSTGRES_PASSWORD": "p@ss/word",
    "S3_ACCESS_KEY": "testing",
    "S3_SECRET_KEY": "testing-secret",
    "SKERRY_SECRET": "testing-skerry",
}


@pytest.fixture
def compose(tool, programs, infra):
    def read(environment, **options):
        files = [f"--file={infra / 'compose.yaml'}", f"--env-file={infra / '.env.example'}"]
        return programs.run(
            [tool("docker-compose"), *files, "config", "--format=json"], environment, **options
        )

    return read


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(compose, missing):
    result = compose({name: value for name, value in SECRETS.items() if name != missing}, check=False)
    assert result.returncode
    assert f"{missing} is missing a value" in result.stderr


def test_ports_are_published_on_loopback_only(compose):
    services = json.loads(compose(SECRETS | {"COMPOSE_PROFILES": "cpu,gpu"}).stdout)["services"]
    published = {
        name: [port["host_ip"] for port in s["ports"]] for name, s in services.items() if "ports" in s
    }
    assert published == {name: ["127.0.0.1"] for name in ("mlflow", "prefect", "s3")}


@pytest.mark.parametrize(
    ("profile", "devices"), [("cpu", {"no-gpu": []}), ("gpu", {"gpu-0": ["0"], "gpu-1": ["1"]})]
)
def test_each_profile_has_workers_for_both_pools(compose, profile, devices):
    services = json.loads(compose(SECRETS | {"COMPOSE_PROFILES": profile}).stdout)["services"]
    workers = {name: service for name, service in services.items() if "worker" in (service["command"] or [])}
    assert "skerry-cpu" in workers.pop("drivers")["command"]
    assert workers.keys() == devices.keys()
    for name, worker in workers.items():
        limit = ["--limit", "1"] if devices[name] else []
        assert worker["command"][3:] == ["--pool", "skerry-gpu", *limit]
        assert [i for request in worker.get("gpus", []) for i in request["device_ids"]] == devices[name]
        assert worker["environment"] == services["drivers"]["environment"]
        assert list(worker["networks"]) == ["default"]  # one address, and no way to the database
    built = [service["image"] for service in services.values() if "build" in service]
    assert sorted(built) == sorted({s["image"] for s in services.values() if s["image"].startswith("skerry")})


@pytest.fixture
def database_folder():
    with postgres_user() as options:
        yield options


def test_the_servers_commands_work_together(database_folder, compose, tool, programs):
    ports = {port: programs.free_port() for port in (4200, 5000, 5432, 8333)}
    text = compose(SECRETS).stdout
    for host, port in {"prefect": 4200, "mlflow": 5000, "postgres": 5432, "s3": 8333}.items():
        text = text.replace(f"{host}:{port}", f"127.0.0.1:{port}")
    text = re.sub(r'(?<=[:="])(4200|5000|5432|8333)\b', lambda port: str(ports[int(port[0])]), text)
    text = text.replace("0.0.0.0", "127.0.0.1").replace("=/data", f"={programs.folder}")
    project = json.loads(text.replace("/scratch", str(programs.folder)))
    services = project["services"]

    def wait_until_healthy(name):
        program, *arguments = services[name]["healthcheck"]["test"][1:]
        programs.wait_for(name, lambda: not programs.run([tool(program), *arguments], check=False).returncode)

    password = {"PGPASSWORD": services["postgres"]["environment"]["POSTGRES_PASSWORD"]}
    Path(database_folder["cwd"], "password").write_text(password["PGPASSWORD"])
    create = [
        tool("initdb"),
        "--username=skerry",
        "--pwfile=password",
        "--auth=scram-sha-256",
        "-EUTF8",
        "data",
    ]
    programs.run(create, **database_folder)
    serve = [tool("postgres"), "-Ddata", "-h127.0.0.1", f"-p{ports[5432]}", "--unix_socket_directories="]
    programs.start("postgres", serve, **database_folder)
    wait_until_healthy("postgres")
    psql = [tool("psql"), f"postgresql://skerry@127.0.0.1:{ports[5432]}/postgres", "--set=ON_ERROR_STOP=1"]
    programs.run(psql, password, input=project["configs"]["databases"]["content"])

    inner = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    moved = [f"-{flag}={programs.free_port()}" for flag in [*inner, "s3.port.grpc"]]
    programs.start("s3", [tool("weed"), *services["s3"]["command"], *moved], services["s3"]["environment"])
    for _ in range(2):  # every `up` runs it
        programs.run(services["bucket"]["command"], services["bucket"]["environment"])
    for name in ("prefect", "mlflow"):
        programs.start(name, services[name]["command"], services[name]["environment"])
    for name in ("prefect", "mlflow"):
        wait_until_healthy(name)

    job = services["drivers"]["environment"]
    log = "import mlflow; mlflow.log_text('hello', 'note.txt')"
    programs.run(["python", "-c", log], job)
    assert httpx.post(f"{job['PREFECT_API_URL']}/flows/", json={"name": "kept"}, trust_env=False).is_success
    query = [*psql, "--tuples-only", "--quiet", "--command=\\c prefect", "--command=SELECT name FROM flow"]
    assert programs.run(query, password).stdout.split() == ["kept"]

    def list_keys(secret):
        keys = {"aws_access_key_id": job["AWS_ACCESS_KEY_ID"], "aws_secret_access_key": secret}
        client = boto3.client("s3", "us-east-1", endpoint_url=job["AWS_ENDPOINT_URL"], **keys)
        return [item["Key"] for item in client.list_objects_v2(Bucket="skerry")["Contents"]]

    (key,) = list_keys(job["AWS_SECRET_ACCESS_KEY"])
    assert key.startswith("mlflow/") and key.endswith("/note.txt")
    with pytest.raises(ClientError, match="SignatureDoesNotMatch"):
        list_keys("wrong")
    assert httpx.get(f"{job['AWS_ENDPOINT_URL']}/skerry/{key}", trust_env=False).status_code == 403

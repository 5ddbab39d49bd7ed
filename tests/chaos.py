"""Training runs under seeded faults, started again until they finish, and compared with an unbroken run."""

import json
import os
import random
import re
import signal
import socket
import sys
import traceback
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from math import inf
from pathlib import Path

from proxy import CUT, LOST_REPLY, TORN_REPLY, Outage, proxy_for

from skerry.flows.embedded import start_mlflow
from skerry.monitors.mlflow_run import open_client
from skerry.processes import Child
from skerry.store.run_store import RunStore
from skerry.store.status import read_status

SIGNALS = ("SIGKILL", "SIGTERM")
ON_DISK = ("failed write", "partial write", "full disk")
OF_SERVERS = ("S3 5xx", "S3 connection", "MLflow down", "Prefect down")
KINDS = (*SIGNALS, *ON_DISK, *OF_SERVERS)
STEPS = 8
SETTINGS = [f"steps={STEPS}", "checkpoint.every_steps=2", "eval.every_steps=3"]
# Each of these uses what the others in its set do, so a start gets one at most.
_RIVALS = [set(SIGNALS), {"partial write", "full disk"}, {"S3 5xx", "S3 connection"}]


@dataclass
class Start:
    code: int
    output: str
    fired: set[str]

    def said(self, word):
        return [json.loads(value) for value in re.findall(rf"^CHAOS {word} (.*)$", self.output, re.MULTILINE)]

    def steps(self, after=""):
        """Those that it printed."""
        return [int(n) for n in re.findall(r"^step (\d+)/", self.output[self.output.index(after) :], re.M)]


class Chaos:
    def __init__(self, stack, project, bucket, s3_url, prefect_url):
        self._project, self._stores = project, {"folder": project / "work/runs", "s3": bucket / "runs"}
        (project / "work/scratch").mkdir(parents=True)
        mlflow = stack.enter_context(closing(start_mlflow()))
        urls = {"S3": s3_url, "MLflow": mlflow.url, "Prefect": prefect_url}
        self._proxies = {name: stack.enter_context(proxy_for(url)) for name, url in urls.items()}
        environment = os.environ | {
            "AWS_ENDPOINT_URL": self._proxies["S3"].url,
            "AWS_MAX_ATTEMPTS": "1",
            "MLFLOW_TRACKING_URI": self._proxies["MLflow"].url,
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
            "PREFECT_API_URL": self._proxies["Prefect"].url,
            "OMP_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "1",  # which a partial write would damage
            "no_proxy": "127.0.0.1",
        }
        ours, theirs = map(stack.enter_context, socket.socketpair())
        command = [
            sys.executable,
            "-P",
            str(Path(__file__).with_name("chaos_child.py")),
            str(theirs.fileno()),
        ]
        stack.callback(Child(command, env=environment, pass_fds=[theirs.fileno()]).stop)
        theirs.close()
        self._orders = stack.enter_context(ours.makefile("rw"))
        mlflow.wait_until_ready()
        self._mlflow = open_client(None)

        self.fired, self.runs, self.starts, self.failures = Counter(), 0, 0, []
        self._imports, self._lengths = [], {}
        for place in ("s3", "folder"):
            start = self._start(place, "unbroken", [], is_measured=True)
            assert start.code == 0, start.output
            self._imports = start.said("modules")[0]
            requests = {name: proxy.requests for name, proxy in self._proxies.items()}
            self._lengths[place] = requests | {"ticks": start.said("ticks")[0]}
        self._unbroken = self._outcome(self._store("folder", "unbroken"))
        assert self._outcome(self._store("s3", "unbroken")) == self._unbroken

    def run(self, seed, count):
        """Until `count` faults have fired, with the kinds in equal shares."""
        self._random = random.Random(seed)
        wanted = Counter(KINDS[number % len(KINDS)] for number in range(count))
        while wanted - self.fired and len(self.failures) < 5:
            self.runs += 1
            left = wanted - self.fired  # S3's own faults should not be left over, to meet no others
            is_on_s3 = max(left["S3 5xx"], left["S3 connection"]) >= left.total() / len(KINDS)
            try:
                self._run_to_the_end("s3" if is_on_s3 else "folder", f"run-{self.runs}", wanted)
            except AssertionError:  # the other runs may show more
                self.failures.append(f"run-{self.runs}: {traceback.format_exc()}")
                print(self.failures[-1])

    def _run_to_the_end(self, place, name, wanted):
        store, saved, workers = self._store(place, name), 0, self._random.choice([0, 1])
        while True:
            left = wanted - self.fired if saved < STEPS else Counter()  # only while there is training to lose
            faults = self._draw(place, left, (STEPS - saved + 1) / (STEPS + 1))
            start = self._start(place, name, faults, f"reward_workers={workers}")
            self.starts += 1
            self.fired.update(start.fired)
            before, saved = saved, max(store.checkpoints.steps(), default=0)
            fired = ", ".join(sorted(start.fired)) or "no fault"
            print(f"{name} ({place}): {fired}; exit {start.code} with checkpoint {saved}")
            self._check_start(start, before, saved, f"{faults}\n{start.output}")
            if start.code == 0 and "MLflow down" not in start.fired:  # or the same command sends the rest
                break
        assert self._outcome(store) == self._unbroken
        self._check_mlflow(read_status(store))

    def _check_start(self, start, saved_before, saved, story):
        assert not start.said("hung") and not re.search(r"Traceback|\| ERROR", start.output), story
        assert saved >= saved_before and "damaged" not in start.output, story
        if start.fired <= {"MLflow down"} or (start.fired == {"Prefect down"} and start.steps()):
            assert start.code == 0, story
        if start.code in (1, 2):
            assert "\nerror: " in f"\n{start.output}", story
        if "SIGTERM" in start.fired:
            assert len(start.steps(after='CHAOS fired "SIGTERM"')) <= 1, story
        if "SIGTERM" in start.fired and start.fired <= {"SIGTERM", "MLflow down", "Prefect down"}:
            assert saved >= max(start.steps(), default=0), story

    def _check_mlflow(self, status):
        experiment = self._mlflow.get_experiment_by_name("skerry").experiment_id
        (run,) = self._mlflow.search_runs([experiment], f"tags.`skerry.run_id` = '{status.id}'")
        curve = self._mlflow.get_metric_history(run.info.run_id, "reward")
        assert sorted((m.step, m.value) for m in curve) == [(r.step, r.reward) for r in status.steps]

    def _outcome(self, store):
        status, history = read_status(store), store.history
        assert (status.state, [record.step for record in status.steps]) == (
            "finished",
            [*range(1, STEPS + 1)],
        )
        for step in status.checkpoints:
            store.checkpoints.verified(step)
        model = store.root / "model"
        return {
            "weights": status.weights_sha256,
            "model": status.model_uri and {name: (model / name).read_bytes() for name in model.files()},
            "rewards": [record.reward for record in status.steps],
            "rollouts": [history.rollouts(record.step) for record in status.steps],
            "evals": status.evals,
            "eval rollouts": [history.eval_rollouts(record.step) for record in status.evals],
        }

    def _draw(self, place, left, share):
        """Up to three faults, within the share of a run that this start has before it."""
        kinds, draw = [], self._random
        for kind in draw.sample(list(left.elements()), left.total()):
            clashes = kind in kinds or any(kind in rivals and rivals & {*kinds} for rivals in _RIVALS)
            if len(kinds) < 3 and not clashes and (place == "s3" or not kind.startswith("S3")):
                kinds.append(kind)
        return [self._fault(kind, self._lengths[place], share * draw.random() ** 1.5) for kind in kinds]

    def _fault(self, kind, lengths, moment):
        draw = self._random
        if kind in OF_SERVERS:
            ways = {"S3 5xx": [500, 502, 503], "S3 connection": [CUT, LOST_REPLY, TORN_REPLY]}
            how = draw.choice(ways.get(kind, [CUT, LOST_REPLY, 500, 503]))
            length = draw.choice([1, 5, 20] if kind in ways else [3, inf, inf])
            return {"kind": kind, "outage": Outage(how, int(moment * lengths[kind.split()[0]]), length)}
        return {
            "kind": kind,
            "tick": int(moment * lengths["ticks"]),
            "seconds": draw.choice([0.1, 60]) if kind == "full disk" else 0.1 * draw.random() ** 2,
            "size": draw.choice([40, 400, 4000, 40_000]),  # where a partial write ends,
            "dies": draw.random() < 0.5,  # and whether the process ends with it
        }

    def _start(self, place, name, faults, *settings, is_measured=False):
        outages = {fault["kind"]: fault["outage"] for fault in faults if "outage" in fault}
        for server, proxy in self._proxies.items():
            proxy.requests = 0
            proxy.outage = next((outage for kind, outage in outages.items() if kind.startswith(server)), None)
        store = self._stores[place]
        settings = [*SETTINGS, *settings, f"name={name}", f"store={store}", f"cache={store}/.cache/{name}"]
        order = {
            "arguments": ["train", "config.toml", *(f"--set={setting}" for setting in settings)],
            "project": str(self._project),
            "folder": str(self._project / "work"),
            "scratch": str(self._project / "work/scratch"),
            "faults": [fault for fault in faults if "outage" not in fault],
            "imports": self._imports,
            "is_measured": is_measured,
        }
        print(json.dumps(order), file=self._orders, flush=True)
        self._imports = []
        start = Start(**json.loads(self._orders.readline()), fired=set())
        start.fired = {*start.said("fired"), *(kind for kind, outage in outages.items() if outage.hits)}
        start.fired |= {"partial write"} if start.code == -signal.SIGXFSZ else set()
        return start

    def _store(self, place, name):
        return RunStore(f"{self._stores[place]}/{name}")

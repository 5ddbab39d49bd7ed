"""Measures islands at scale, without a real model. Use an idle machine.

memory: the syncer's peak over one round of 100 MB pushes, for 2 islands and for 16.
slow:   a decoupled island's steps an hour beside an equal, and beside one that is three times slower.
many:   16 islands of a tiny model, as processes. Give it an s3:// store.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import skerry
from skerry.config.islands import IslandsConfig
from skerry.storage.location import Location
from skerry.store.islands_store import IslandsStore
from skerry.store.run_store import RunStore
from skerry.store.status import read_status
from skerry.sync.syncer import Syncer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

PUSH_VALUES = 25_000_000
SLEEPING_REWARD = """
import time, zlib
def slept(completions, seconds):
    time.sleep(seconds)
    return [zlib.crc32(text.encode()) % 10 for text in completions]
"""


def merge_and_measure(root):
    """In a new process, so that its peak is the syncer's alone."""
    syncer = Syncer(IslandsStore(root), IslandsConfig(members=["any"]))
    round = syncer.merge(syncer.due())
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    return len(round.pushes), int(peak.split()[1]) / 1e3, round.merge_seconds


def memory(store):
    import islanders

    islanders.SHAPES = {f"tensor-{number}": (PUSH_VALUES // 8,) for number in range(8)}
    for count in (2, 16):
        sea = islanders.Sea(store / f"memory-{count}", [f"island-{number}" for number in range(count)])
        for number, island in enumerate(sea.members):
            island.train(islanders.drawn(number, 1e-4))
        sea.pushed(count)
        sea.close()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            pushes, peak, seconds = process.submit(merge_and_measure, str(sea.store.root)).result()
        print(f"{pushes} pushes: peak {peak:.0f} MB, merged in {seconds:.1f} s")
        sea.store.root.remove()


def tiny_config(folder, store, name, sleeps, **settings):
    from tiny import save_model, write_project

    write_project(folder, save_model(folder / "model"))
    (folder / "slept.py").write_text(SLEEPING_REWARD)
    envs = [
        {
            "name": f"env-{number}",
            "data": folder / "train.jsonl",
            "rewards": [{"function": f"{folder}/slept.py:slept", "args": {"seconds": seconds}}],
        }
        for number, seconds in enumerate(sleeps)
    ]
    members = [{"name": f"island-{number}", "envs": [env["name"]]} for number, env in enumerate(envs)]
    common = {
        "model": folder / "model",
        "groups_per_step": 1,
        "sampling": {"max_tokens": 6},
        "reward_workers": 0,
    }
    islands = settings.pop("islands") | {"members": members}
    return common | settings | {"name": name, "store": str(store), "envs": envs, "islands": islands}


def slow(store):
    with tempfile.TemporaryDirectory() as folder:
        for name, other in [("equal", 0.5), ("slower", 1.7)]:
            config = tiny_config(
                Path(folder), store, name, [0.5, other], steps=30, islands={"mode": "decoupled"}
            )
            status = skerry.islands(config)
            runs = [read_status(RunStore(f"{status.run}/islands/{island.name}")) for island in status.islands]
            # The last step waits for its own pushes, in order to leave.
            print(name, [f"{fmean(step.seconds for step in run.steps[:-1]):.3f} s a step" for run in runs])
            print(name, [f"{run.steps[-1].seconds:.1f} s for the last" for run in runs])


def many(store):
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        config = tiny_config(Path(folder), store, "many", [0] * 16, steps=8, islands={"sync_every": 2})
        status = skerry.islands(config | {"placement": {"lost_seconds": 300}})  # all start on few cores
        hashes = {
            read_status(RunStore(f"{status.run}/islands/{i.name}")).weights_sha256 for i in status.islands
        }
        print(f"{len(status.islands)} islands, {status.round} rounds, {len(hashes)} final weights")
        print(f"{time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["memory", "slow", "many"])
    parser.add_argument("--store", help="by default a temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        globals()[options.what](Location(options.store or scratch))

"""How time and memory grow with ten times the steps, groups or islands. Use an idle Linux machine.

It uses a tiny model, so that skerry's own work is not hidden behind torch's. commands.py does the rows.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import skerry
from skerry.libraries import configure_libraries

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

REWARD = """
import zlib, psutil
def letters(completions, log_metric):
    log_metric("mb", psutil.Process().parent().memory_info().rss / 1e6)
    return [zlib.crc32(text.encode()) % 10 for text in completions]
"""


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def train(folder, **settings):
    from tiny import save_model, write_project

    write_project(folder, save_model(folder / "model"))
    (folder / "rewards.py").write_text(REWARD)
    settings |= {"store": str(folder / "runs"), "optimizer.lr": 1e-6}
    return skerry.train(folder / "config.toml", settings).steps


def steps(folder, count):
    records = train(folder, steps=count, groups_per_step=1)
    for start in (100, count - 100) if count > 100 else ():
        part = records[start : start + 100]
        seconds, memory = median(r.seconds for r in part), part[-1].metrics["envs/letters/logged/mb"]
        print(f"  steps {start + 1} to {start + 100}: {1000 * seconds:.1f} ms a step, {memory:.0f} MB")
    return sum(record.seconds for record in records), peak_mb()


def groups(folder, count):
    records = train(folder, steps=4, groups_per_step=count, group_size=8)
    return median(record.seconds for record in records[1:]), peak_mb()


def islands(folder, count):
    """A whole strict round of 10 MB: every island's push, the merge, and every island's pull."""
    import islanders

    from skerry.storage.location import Location

    islanders.SHAPES = {f"tensor-{number}": (312_500,) for number in range(8)}
    sea = islanders.Sea(Location(folder), [f"island-{number}" for number in range(count)])
    changes, seconds = [islanders.drawn(0, 1e-4)] * count, []
    for _ in range(3):
        began = time.perf_counter()
        sea.round(changes)
        seconds.append(time.perf_counter() - began)
    sea.close()
    return median(seconds), peak_mb()


SMALL = {steps: 100, groups: 32, islands: 2}

if __name__ == "__main__":
    names = [measure.__name__ for measure in SMALL]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    only = parser.parse_args().only
    configure_libraries()
    for measure, small in SMALL.items():
        for count in (small, 10 * small) if measure.__name__ in only else ():
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
            ):
                seconds, memory = process.submit(measure, Path(folder), count).result()
            print(f"{count} {measure.__name__}: {seconds:.3f} s, peak {memory:.0f} MB", flush=True)

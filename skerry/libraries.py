"""Defaults for the libraries that skerry runs on."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_DEFAULTS = {
    "DO_NOT_TRACK": "true",
    "GOMP_SPINCOUNT": "300",  # threads that spin for longer are ruinous beside any other busy process
    "HF_HUB_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # the monitor retries by itself
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for torch's large tensors
    "TRANSFORMERS_VERBOSITY": "error",
}

# What a run imports on first use, at a second or so each. Time spent waiting for a server can go to them.
IMPORTED_LATER = ["prefect.flow_engine", "transformers.modeling_utils", "torch._dynamo", "mlflow"]


def configure_libraries() -> None:
    """Call before importing them. A user's own setting wins."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    # Docker passes on as empty what the worker lacks, and botocore takes that for a value.
    passed_on = ("AWS_", "HF_", "PRIME_", "WANDB_")
    for name in [name for name, value in os.environ.items() if not value and name.startswith(passed_on)]:
        del os.environ[name]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Around their imports, which make a million objects and no garbage."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()

"""vLLM as a child process. It listens on a Unix socket that only this user can reach."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from skerry.config.inference import VllmConfig
from skerry.errors import UserError
from skerry.inference.endpoint import Endpoint, Unavailable
from skerry.model.source import ModelSource
from skerry.processes import Child

_START_SECONDS = 3600  # it may have a model to download
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank takes
CPU_DEFAULTS = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TORCH_COMPILE_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}


@dataclass(frozen=True)
class Serving:
    """What a run needs of vLLM."""

    model: ModelSource
    dtype: str
    context_length: int
    lora_rank: int | None
    lora_layers: tuple[str, ...]
    top_k: int  # the largest whose kept tokens must come back
    gpus: tuple[str, ...]  # none on a CPU
    gpu_share: float
    sleeps: bool


def find_executable(name: str) -> str | None:
    """Also beside this Python, whose environment need not be activated."""
    return shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)


def serve_arguments(config: VllmConfig, serving: Serving) -> list[str]:
    options: dict[str, object] = {
        "revision": serving.model.commit,
        "dtype": serving.dtype,
        "max-model-len": serving.context_length,
        "generation-config": "vllm",
        # Else it prefers Mistral's own files to those that the trainer reads, and downloads both.
        "config-format": "hf",
        "load-format": "hf",
        "tokenizer-mode": "hf",
        "logprobs-mode": "processed_logprobs",
        "max-logprobs": max(20, serving.top_k),
        "tensor-parallel-size": config.tensor_parallel_size,
        "gpu-memory-utilization": f"{serving.gpu_share:.2f}" if serving.gpus else None,
        "enforce-eager": not serving.gpus,
        "no-enable-chunked-prefill": not serving.gpus,  # on a CPU, splitting a seeded prompt crashes vLLM
        "enable-sleep-mode": serving.sleeps and bool(serving.gpus),
        "enable-lora": bool(serving.lora_rank),
        "disable-uvicorn-access-log": True,
    }
    if serving.lora_rank:
        if serving.lora_rank > _LORA_RANKS[-1]:
            raise UserError(f"vLLM takes a lora.rank of up to {_LORA_RANKS[-1]}")
        options["max-lora-rank"] = min(rank for rank in _LORA_RANKS if rank >= serving.lora_rank)
    flags = [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items() if value
    ]
    # Else vLLM wraps the output layer too, and on a CPU crashes when it scores a batch.
    if serving.lora_layers:
        flags += ["--lora-target-modules", *serving.lora_layers]
    return ["serve", serving.model.fetch(), *flags, *config.args]


def serve_environment(executable: str, serving: Serving) -> dict[str, str]:
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if not serving.gpus:
        defaults |= CPU_DEFAULTS
    elif serving.dtype == "float32":  # else its attention rounds to TF32, and the trainer's does not
        defaults["TRITON_F32_DEFAULT"] = "ieee"
    required = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_API_KEY": "",
        "CUDA_VISIBLE_DEVICES": ",".join(serving.gpus),
        # It builds GPU kernels with the `ninja` of its own environment, which nobody has activated.
        "PATH": os.pathsep.join([*os.get_exec_path(), str(Path(executable).resolve().parent)]),
    }
    return defaults | os.environ | required


class VllmProcess:
    def __init__(self, config: VllmConfig, serving: Serving, log: Path) -> None:
        executable = find_executable(config.executable) or config.executable
        self._command = [executable, *serve_arguments(config, serving)]
        self._environment = serve_environment(executable, serving)
        self._log = log
        self._child: Child | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="skerry-")
        self._socket = Path(self._folder.name, "vllm")
        self.endpoint = Endpoint("vLLM", "http://localhost", config, socket=str(self._socket))

    async def restart(self) -> None:
        self._stop()
        with self._log.open("ab") as log:
            log_start = log.tell()
            command = [*self._command, f"--uds={self._socket}"]
            self._child = Child(command, stdout=log, stderr=subprocess.STDOUT, env=self._environment)
        deadline = time.monotonic() + _START_SECONDS
        while self._child.process.poll() is None and time.monotonic() < deadline:
            try:
                await self.endpoint.call("/health")
                return
            except Unavailable:
                await asyncio.sleep(0.25)
        output = self._log.read_bytes()[log_start:].decode(errors="replace")
        # Its warnings quote errors that it has got over.
        cause = re.search(r"\b(\w*Error|error): .*", re.sub(r"\b(WARNING|INFO) .*", "", output))
        raise UserError(f"vLLM did not start{f' ({cause[0][:300]})' if cause else ''}; see {self._log}")

    def close(self) -> None:
        self._stop()
        self._folder.cleanup()

    def _stop(self) -> None:
        if self._child:
            self._child.stop()
        self._socket.unlink(missing_ok=True)

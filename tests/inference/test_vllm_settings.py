"""What is asked of vLLM, where no server is needed to tell."""

import asyncio
import os
import shutil
from dataclasses import replace

import pytest

from skerry.config.inference import VllmConfig
from skerry.episodes import Request
from skerry.errors import UserError
from skerry.inference import wire
from skerry.inference.vllm_process import Serving, VllmProcess, serve_arguments, serve_environment
from skerry.model.source import find_model


@pytest.fixture
def serving(model):
    return Serving(find_model(str(model)), "float32", 512, None, (), 0, ("0",), 0.9, sleeps=False)


def test_vllm_reads_the_trainers_files_and_computes_as_precisely(serving, monkeypatch):
    monkeypatch.delenv("TRITON_F32_DEFAULT", raising=False)
    formats = {"--config-format=hf", "--load-format=hf", "--tokenizer-mode=hf"}
    assert formats <= set(serve_arguments(VllmConfig(), serving))
    assert serve_environment("vllm", serving)["TRITON_F32_DEFAULT"] == "ieee"
    assert "TRITON_F32_DEFAULT" not in serve_environment("vllm", replace(serving, dtype="bfloat16"))


def test_vllm_finds_the_tools_of_its_own_environment(serving, tmp_path):
    (tmp_path / "builder").touch(0o755)
    path = serve_environment(str(tmp_path / "vllm"), serving)["PATH"]
    assert path.startswith(os.environ["PATH"])
    assert shutil.which("builder", path=path) == str(tmp_path.resolve() / "builder")


def test_a_start_that_fails_is_explained_by_its_error_and_not_by_a_warning(serving, tmp_path):
    program = tmp_path / "vllm"
    program.write_text(
        "#!/bin/sh\necho 'WARNING 01-04 [x.py:1] Skipped it: ImportError: no kernels'\n"
        "echo '(EngineCore) ERROR 01-04 [core.py:9] ValueError: too little memory'\n"
    )
    program.chmod(0o755)
    process = VllmProcess(VllmConfig(executable=str(program)), serving, tmp_path / "log")
    with pytest.raises(UserError, match=r"did not start \(ValueError: too little memory\)"):
        asyncio.run(process.restart())
    process.close()


def test_a_temperature_that_vllm_would_change_or_refuse_is_named():
    for temperature in (0.001, 2.5):
        with pytest.raises(UserError, match=f"from 0.01 to 2, not {temperature}"):
            wire.completion_body("model", Request((0,), 1, temperature, seed=0), ())
    for temperature in (0, 0.01, 2):
        body = wire.completion_body("model", Request((0,), 1, temperature, seed=0), ())
        assert body["temperature"] == temperature

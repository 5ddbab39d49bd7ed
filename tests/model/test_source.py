import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants
from tiny import END_OF_TURN, EOS, make_module, make_tokenizer, save_model

from skerry.config.schema import TrainerConfig
from skerry.errors import UserError
from skerry.model.policy import load_policy
from skerry.model.source import find_model

COMMIT = "a" * 40


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The snapshot of the hub model some/model, in a cache without a network."""
    repository = tmp_path / "hub/models--some--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    (snapshot := repository / "snapshots" / COMMIT).mkdir(parents=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return snapshot


def write_adapter(folder, base):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base and str(base)}))
    return str(folder)


def test_a_sharded_hub_model_loads_from_the_cache_without_a_network(cached):
    module = make_module()
    module.save_pretrained(cached, max_shard_size="20KB")
    make_tokenizer().save_pretrained(cached)
    source = find_model("some/model")
    assert len(list(cached.glob("*.safetensors"))) > 2 and source.commit == COMMIT
    loaded = load_policy(source, TrainerConfig()).module.state_dict()
    assert all(tensor.equal(loaded[name]) for name, tensor in module.state_dict().items())


def test_a_gated_model_says_how_to_get_access(cached, monkeypatch):
    class Gate(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        with pytest.raises(UserError, match=r"'some/gated' is gated: .* set HF_TOKEN"):
            find_model("some/gated")
        server.shutdown()


def test_an_adapter_that_cannot_be_used_is_named_with_the_reason(cached, tmp_path, model):
    write_adapter(cached, model)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/adapter_config.json").write_text("{")
    for name, reason in [
        ("some/model", "is an adapter on the hub; download it"),
        (str(tmp_path / "broken"), "cannot be read"),
        (write_adapter(tmp_path / "none", None), "names no base model"),
        (write_adapter(tmp_path / "itself", tmp_path / "itself"), "names no base model"),
        (write_adapter(tmp_path / "moved", tmp_path / "gone"), "needs its base, but model .*gone"),
        (write_adapter(tmp_path / "second", write_adapter(tmp_path / "first", model)), "is an adapter too"),
    ]:
        with pytest.raises(UserError, match=f"{name}' {reason}"):
            find_model(name)


def test_an_adapters_own_end_of_text_stops_its_samples(tmp_path):
    base = save_model(tmp_path / "base")
    (base / "generation_config.json").unlink()
    tokenizer = make_tokenizer()
    tokenizer.eos_token = "<|end|>"
    tokenizer.save_pretrained(adapter := write_adapter(tmp_path / "adapter", base))
    assert (find_model(str(base)).stop_ids, find_model(adapter).stop_ids) == ({EOS}, {EOS, END_OF_TURN})

"""Servers on loopback for tests: stock vLLM, and a small OpenAI-compatible endpoint."""

import json
import os
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from uuid import uuid4

import boto3
import httpx
import pytest
from s3fs import S3FileSystem
from tiny import END_OF_TURN, wait_for

from skerry.inference.vllm_process import CPU_DEFAULTS
from skerry.processes import Child
from skerry.storage.location import Location


@contextmanager
def new_bucket(endpoint, **credentials):
    """Points this process and its children at that S3 server."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            **credentials,
        }.items():
            patch.setenv(name, value)
        patch.setattr("skerry.storage.s3._patient_until", {})
        S3FileSystem.clear_instance_cache()
        boto3.Session().client("s3").create_bucket(Bucket=(name := f"test-{uuid4().hex[:8]}"))
        yield Location(f"s3://{name}")
        S3FileSystem.clear_instance_cache()


@contextmanager
def real_vllm_servers(executable, model, folder):
    """Started as the manual tells users to. `full` has its weights replaced; `frozen` only gets adapters."""
    environment = CPU_DEFAULTS | {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    }
    common = "--host 127.0.0.1 --dtype float32 --enforce-eager --logprobs-mode processed_logprobs"
    common += " --no-enable-chunked-prefill"
    layers = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"
    flags = {
        "full": common,
        "frozen": f"{common} --enable-lora --max-lora-rank 64 --lora-target-modules {layers}",
    }
    urls, children = {}, {}
    with ExitStack() as stack:
        for name, arguments in flags.items():
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            command = [executable, "serve", str(model), f"--port={port}", *arguments.split()]
            children[name] = Child(
                command, env=os.environ | environment, stdout=log, stderr=subprocess.STDOUT
            )
            stack.callback(children[name].stop)
            urls[name] = f"http://127.0.0.1:{port}"

        def is_up(name):
            assert children[name].process.poll() is None, (folder / f"{name}.log").read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"{urls[name]}/health", trust_env=False).is_success

        wait_for(lambda: all(map(is_up, urls)), 600)
        yield SimpleNamespace(**urls)


@contextmanager
def chat_endpoint(say=lambda body: "hello", key=None, tokenizer=None, on_models=lambda: None):
    """Serves the model "big". With a tokenizer it also takes ids. `statuses` come before any real answer."""

    def answer(path, body):
        if path == "/v1/models":
            on_models()
            return {"data": [{"id": "big"}]}
        if path == "/v1/chat/completions":
            if isinstance(said := say(body), dict):
                return said
            return {"choices": [{"message": {"content": said}, "finish_reason": "stop"}]}
        if tokenizer and path == "/detokenize":
            return {"prompt": tokenizer.decode(body["tokens"])}
        if tokenizer and path == "/v1/completions":
            if server.aborts and server.aborts.pop():
                return {"choices": [{"token_ids": [7], "finish_reason": "abort"}]}
            return {"choices": [{"token_ids": [7, 9999, END_OF_TURN], "finish_reason": "stop"}]}
        if path == "/detokenize":
            return {"content": "another server's form"}
        return None

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self):
            server.connections.add(self)
            with suppress(ConnectionError):
                super().handle()
            server.connections.discard(self)

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "null")
            server.requests.append((self.path, body))
            if key and self.headers.get("authorization") != f"Bearer {key}":
                status, reply = 401, {"error": f"bad key {self.headers.get('authorization')}"}
            elif server.statuses:
                status, reply = server.statuses.pop(0), {}
            else:
                reply = answer(self.path, body)
                status = 200 if reply else 404
            content = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        server.requests, server.statuses, server.aborts, server.connections = [], [], [], set()
        server.config = {"model": "big", "base_url": f"http://127.0.0.1:{server.server_port}/v1"}
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()

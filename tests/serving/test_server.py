"""`vllm serve`, as a user starts it: in processes of its own and behind its HTTP API."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager

import lowprec
from tests.helpers.tiny_models import save_with_tokenizer
from tests.serving.engines import (
    DTYPE,
    NEW_TOKENS,
    OPTIONS,
    PROMPTS,
    assert_follows,
    mixture,
    reference,
    saved,
)

_HOST = "127.0.0.1"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def flags(options):
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield from (f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value))


@contextmanager
def server(folder, log):
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    options = OPTIONS | {"host": _HOST, "port": port, "dtype": str(DTYPE).removeprefix("torch.")}
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        folder,
        "--quantization",
        "lowprec",
    ]
    with log.open("w") as output:
        arguments = [*command, *flags(options)]
        process = subprocess.Popen(arguments, stdout=output, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 1200
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield f"http://{_HOST}:{port}"
    finally:
        process.terminate()
        process.wait()


def completion(address, prompt):
    fields = {
        "prompt": prompt,
        "max_tokens": NEW_TOKENS,
        "temperature": 0,
        "logprobs": 0,
        "return_token_ids": True,
    }
    request = urllib.request.Request(
        f"{address}/v1/completions", json.dumps(fields).encode(), {"Content-Type": "application/json"}
    )
    with _DIRECT.open(request, timeout=600) as response:
        (choice,) = json.load(response)["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def test_the_server_gives_the_tokens_of_transformers(tmp_path):
    folder, log = tmp_path / "model", tmp_path / "log"
    model = mixture(mlp_only_layers=[0])
    save_with_tokenizer(model, folder)
    recipes = {"layers.0": "fp8_w8a8", "q_proj": "fp8_w8a16", "*": "nvfp4_w4a16"}
    saved(lowprec.quantize_model(model, recipes), folder)
    with server(folder, log) as address:
        answers = [completion(address, prompt) for prompt in PROMPTS]
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert_follows(reference(folder), prompt, *answer)
    assert log.read_text().count("lowprec runs ") == 1

"""A real server on the loopback address, and the `openai` client that talks to it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
VLLM = Path(os.environ.get("VLLM_VENV", "build/vllm")).resolve() / "bin"
VLLM_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "PATH": f"{VLLM}{os.pathsep}{os.environ['PATH']}",
}
COUNTRIES = {
    "France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid",
    "Germany": "Berlin", "Egypt": "Cairo", "Peru": "Lima", "Norway": "Oslo",
    "Greece": "Athens", "Russia": "Moscow", "Kenya": "Nairobi", "Cuba": "Havana",
    "Austria": "Vienna", "Portugal": "Lisbon", "Ireland": "Dublin", "Thailand": "Bangkok",
}  # fmt: skip


class Server:
    def __init__(self, model, port, process, log):
        self.model, self.process, self._log = str(model), process, log
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0
        )

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def answer(self, question, tokens=12):
        chunks = self.client.chat.completions.create(
            model=self.model,
            messages=[{"role": "user", "content": question}],
            max_tokens=tokens,
            temperature=0,
            stream=True,
        )
        return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)

    def capitals(self):
        """Sixteen streamed requests at once."""
        with ThreadPoolExecutor(len(COUNTRIES)) as pool:
            return [*pool.map(self.answer, (f"What is the capital of {c}?" for c in COUNTRIES))]


@contextlib.contextmanager
def running(model, command, environment=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.NamedTemporaryFile() as log, tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            stdout=log,
            stderr=subprocess.STDOUT,
            cwd=folder,  # so that it imports what is installed
            env=os.environ | {"HF_ASSETS_CACHE": folder} | (environment or {}),
            start_new_session=True,
        )
        try:
            server, deadline = Server(model, port, process, log), time.monotonic() + 900
            while not _is_up(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start:\n{server.log}")
                time.sleep(1)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _is_up(server):
    try:
        server.client.with_options(timeout=20).models.list()
    except openai.APIConnectionError:
        return False
    return True


def vllm(*options, model=GRANITE, settings=None):
    """Stock vLLM if `settings` is None."""
    command = [
        VLLM / "vllm",
        "serve",
        model,
        "--enforce-eager",
        "--max-model-len",
        "1024",
        *options,
    ]
    if settings is not None:
        command += ["--quantization", "moe_core"]
        command += ["--additional-config", json.dumps({"moe_core": settings})]
    return running(model, command, VLLM_ENVIRONMENT)


def transformers_serve(*options, model=GRANITE):
    command = [sys.executable, "-m", "moe_core", "serve", model, "--continuous-batching"]
    return running(
        model, [*command, "--cb-num-blocks", "64", "--cb-max-batch-tokens", "512", *options]
    )

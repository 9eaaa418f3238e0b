"""A real Ollama server on loopback, with a home of its own and its cloud off."""

import os
import socket
import time
from contextlib import contextmanager, suppress

import requests

from tests.support.real import llama_program
from tests.support.waiting import WAIT_SECONDS, run_program, running_program


class Ollama:
    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.host = f"127.0.0.1:{probe.getsockname()[1]}"
        self.program = llama_program("ollama")
        settings = {"HOST": self.host, "NO_CLOUD": "1", "MODELS": str(home / "models"), "FLASH_ATTENTION": "0"}
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(home)} | {
            f"OLLAMA_{key}": value for key, value in settings.items()
        }

    def create(self, modelfile):
        done = run_program(
            [self.program, "create", "tiny", "-f", modelfile], env=self.environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr

    def post(self, endpoint, **request):
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 12, "num_ctx": 256, "num_thread": 1}
        body = {"model": "tiny", "stream": False, "keep_alive": 0, "options": options, **request}
        reply = requests.post(f"http://{self.host}/api/{endpoint}", json=body, timeout=WAIT_SECONDS)
        assert reply.ok, reply.text
        return reply.json()

    def prompt(self, messages):
        """What the model would be sent. It stays loaded for the next call."""
        reply = self.post("chat", messages=messages, _debug_render_only=True, truncate=False, keep_alive=60)
        return reply["_debug_info"]["rendered_template"]


@contextmanager
def running_ollama(home):
    ollama = Ollama(home)
    with (
        (home / "log").open("w") as log,
        running_program([ollama.program, "serve"], env=ollama.environment, stdout=log, stderr=log) as server,
    ):
        for _ in range(10 * WAIT_SECONDS):
            assert server.poll() is None, (home / "log").read_text()
            with suppress(requests.ConnectionError):
                requests.get(f"http://{ollama.host}", timeout=WAIT_SECONDS)
                break
            time.sleep(0.1)
        yield ollama

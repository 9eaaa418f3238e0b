"""A real Ollama server on loopback, with a home of its own and its cloud off."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import requests

from tests.support.real import llama_program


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
        done = subprocess.run(
            [self.program, "create", "tiny", "-f", modelfile], env=self.environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr

    def post(self, endpoint, **request):
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 12, "num_ctx": 256, "num_thread": 1}
        body = {"model": "tiny", "stream": False, "keep_alive": 0, "options": options, **request}
        reply = requests.post(f"http://{self.host}/api/{endpoint}", json=body, timeout=120)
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
        subprocess.Popen([ollama.program, "serve"], env=ollama.environment, stdout=log, stderr=log) as server,
    ):
        try:
            for _ in range(300):
                with suppress(requests.ConnectionError):
                    requests.get(f"http://{ollama.host}", timeout=60)
                    break
                time.sleep(0.1)
            yield ollama
        finally:
            server.terminate()

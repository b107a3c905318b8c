"""A real ComfyUI server on loopback, driven through its API."""

import json
import socket
import subprocess
import time
import urllib.request
from pathlib import Path


class PromptFailedError(Exception):
    pass


class ComfyServer:
    """`base` holds its custom_nodes, models and user folders. It starts at once; `wait_until_up` waits for it."""

    def __init__(self, python, comfyui, base, *options):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.base, self.address, self._log = base, f"http://127.0.0.1:{port}", base / f"log-{port}.txt"
        options += ("--listen", "127.0.0.1", "--port", port, "--base-directory", base, "--disable-api-nodes")
        command = [python, Path(comfyui, "main.py").resolve(), *options, "--database-url", "sqlite:///:memory:"]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=base)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        self._process.kill()
        self._process.wait()

    def log(self):
        return self._log.read_text("utf-8", errors="replace")

    def _wait_for(self, condition, limit_s=600):
        deadline = time.monotonic() + limit_s
        while not (answer := condition()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"ComfyUI ended or hung:\n{self.log()[-3000:]}")
            time.sleep(0.1)
        return answer

    def wait_until_up(self):
        self._wait_for(lambda: "To see the GUI" in self.log())

    def ask(self, route, body=None):
        request = urllib.request.Request(f"{self.address}/{route}", body and json.dumps(body).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            return json.load(reply)

    def run(self, graph):
        """Return its outputs. It watches the log, since requests would take the server's time from the sampler."""
        done = self.log().count("Prompt executed in")
        prompt = self.ask("prompt", {"prompt": graph})["prompt_id"]
        self._wait_for(lambda: self.log().count("Prompt executed in") > done)
        history = self._wait_for(lambda: self.ask(f"history/{prompt}"))[prompt]
        if history["status"]["status_str"] != "success":
            raise PromptFailedError(history["status"]["messages"][-1][1].get("exception_message", "cancelled"))
        return history["outputs"]

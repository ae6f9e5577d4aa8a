"""A real `llamapy server` on a free loopback port, and the real clients for it."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import anthropic
import httpx
import openai
import psutil
import uvicorn
from generated import tiny_models
from helpers import OWN_CONSOLE, WINDOWS, wait_until
from prometheus_client.parser import text_string_to_metric_families

ENDLESS = {"max_tokens": 10**9, "extra_body": {"ignore_eos": True}}  # under --context-shift


class Server:
    def __init__(self, *arguments, env=None, python=sys.executable, prelude=None, **process):
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        start = ["-c", f"{prelude}\nimport llamapy.__main__"] if prelude else ["-m", "llamapy"]
        command = [python, *start, "server", "--port", "0", "-t", "1", *map(str, arguments)]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                command, stderr=log, env=os.environ | (env or {}), **OWN_CONSOLE, **process
            )
        wait_until(lambda: "serving" in self.log or self.process.poll() is not None, 300)
        assert "serving" in self.log, self.log
        self.url = re.search(r"http://127\.0\.0\.1:\d+", self.log)[0]
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.openai = self.client(openai.OpenAI, "/v1")
        self.anthropic = self.client(anthropic.Anthropic)

    def client(self, kind, path="", **options):
        """It validates each reply against its own types."""
        usual = {"api_key": "none", "max_retries": 0, "timeout": 120, "_strict_response_validation": True}
        return kind(base_url=self.url + path, **usual | options)

    @property
    def log(self):
        return self._log.read_text("utf-8", "replace")

    @property
    def children(self):
        """Windows cannot say what a process is while it starts or ends, so then they are listed again."""

        def is_console(process):
            return WINDOWS and process.cmdline()[0].endswith("conhost.exe")

        def is_listed():
            with suppress(psutil.AccessDenied, psutil.NoSuchProcess, IndexError):
                found[:] = [each for each in server.children(recursive=True) if not is_console(each)]
                return True
            return False

        server, found = psutil.Process(self.process.pid), []
        wait_until(is_listed)
        return found

    @property
    def connections(self):
        """Those that it holds open. Wine does not say whose a socket is, so they are known by their port."""
        owner = psutil if WINDOWS else psutil.Process(self.process.pid)
        held = (
            each for each in owner.net_connections("tcp4") if each.status in ("ESTABLISHED", "CLOSE_WAIT")
        )
        return [each for each in held if each.laddr[1] == self.http.base_url.port]

    def health(self, model, key="state"):
        return self.http.get("/health").json()["models"][model][key]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [each for family in families for each in family.samples if each.name == f"llamapy_{name}"]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def wait_until_at_rest(self):
        """No request is open, and no model computes."""

        def rests():
            return not any(child.cpu_percent(0.2) > 10 for child in self.children)

        wait_until(lambda: self.metric("open_requests") == 0 and rests())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in (self.http, self.openai, self.anthropic):
            client.close()
        self.process.kill()
        self.process.wait()
        log = self.log
        self._folder.cleanup()
        assert "Traceback" not in log and "in a request:" not in log, log


@contextmanager
def running(app):
    """Serve an ASGI app from a thread, and yield its URL."""
    server = uvicorn.Server(
        uvicorn.Config(app, port=0, log_config=None, lifespan="off", timeout_graceful_shutdown=1)
    )
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


def events_of(response):
    lines = (line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: "))
    return [json.loads(line) for line in lines if line != "[DONE]"]


_ACTING = (
    "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant "
    "{% if not tools or messages[-1].role == 'tool' %}<|answer|>{% endif %}{% endif %}"
)
ANSWER = "All done."


def actor(path, name, arguments, n_ctx=2**14):
    """Write a model that always makes this call, and answers a tool's result with `ANSWER`."""
    call = json.dumps({"name": name, "arguments": arguments}).encode()
    script = ["<tool_call>", call, "</tool_call>", "<|im_end|>", "<|answer|>", ANSWER.encode()]
    markers = {"markers": ["<|answer|>"], "added": ["<tool_call>", "</tool_call>"]}
    return tiny_models.write(path, template=_ACTING, script=script, layers=1, n_ctx=n_ctx, **markers)

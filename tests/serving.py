"""A real `llamapy server` on a free loopback port, and the real clients for it."""

import os
import re
import subprocess
import sys
import tempfile

import anthropic
import httpx
import openai
import psutil
from helpers import wait_until
from prometheus_client.parser import text_string_to_metric_families

ENDLESS = {"max_tokens": 10**9, "extra_body": {"ignore_eos": True}}  # under --context-shift


class Server:
    def __init__(self, *arguments, env=None, python=sys.executable):
        self._log = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115
        command = [python, "-m", "llamapy", "server", "--port", "0", "-t", "1", *map(str, arguments)]
        self.process = subprocess.Popen(command, stderr=self._log, env=os.environ | (env or {}))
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
        with open(self._log.name) as file:  # noqa: PTH123
            return file.read()

    @property
    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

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
        self._log.close()
        assert "Traceback" not in log and "in a request:" not in log, log

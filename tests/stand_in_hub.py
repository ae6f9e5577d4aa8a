"""A stand-in for the hub, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from helpers import cli


class Hub(ThreadingHTTPServer):
    """One repository, "us/model"."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.downloads, self.commit = {}, [], "a" * 40
        self.n_sent, self.knows_ranges = 0, True  # the bytes of all the ranges
        self.is_silent, self.is_private, self.stopping = False, False, threading.Event()
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "LLAMAPY_CACHE": str(home)}
        self.env |= {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN": ""}
        self.env |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_HUB_OFFLINE": "0"}

    def open(self, *arguments, name="us/model", **options):
        """The name of the file that gets loaded."""
        cli("pull", name, *arguments, env=self.env | options)
        first = cli("info", name, *arguments, env=self.env | options).stdout.splitlines()[0]
        return Path(first).name

    def refusal(self, *arguments):
        return cli("info", *arguments, env=self.env, status=1).stderr


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        name = path.partition("/us/model/resolve/")[2].partition("/")[2]
        if self.server.is_silent:
            self.server.stopping.wait()
        elif self.server.is_private:
            self.answer(401, b"{}")
        elif re.fullmatch("/api/models/us/model(/revision/main)?", path):
            siblings = [{"rfilename": name} for name in files]
            self.answer(200, json.dumps({"id": "us/model", "siblings": siblings}).encode())
        elif path == "/api/models/us/model/tree/main":
            entries = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": name} for name in files
            ]
            self.answer(200, json.dumps(entries).encode())
        elif (
            name in files
            and self.server.knows_ranges
            and (span := re.findall(r"\d+", self.headers["Range"] or ""))
        ):
            self.answer_range(files[name], int(span[0]), int(span[1]) + 1)
        elif name in files:
            self.server.downloads += [name] * (self.command == "GET")
            self.answer(200, files[name])
        else:
            self.answer(404, b"{}")

    do_HEAD = do_GET

    def answer(self, status, body):
        self.send_response(status)
        headers = {
            "ETag": hashlib.sha256(body).hexdigest(),
            "X-Repo-Commit": self.server.commit,
            "Content-Length": len(body),
        }
        for header in (headers if status == 200 else headers | {"X-Error-Code": "RepoNotFound"}).items():
            self.send_header(*header)
        self.end_headers()
        with suppress(ConnectionError):  # a reader may want only the start
            self.wfile.write(body if self.command == "GET" else b"")

    def answer_range(self, data, start, end):
        body = data[start:end]
        self.server.n_sent += len(body)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(data)}")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

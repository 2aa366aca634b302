"""A stand-in for the Hugging Face hub on loopback, for the real huggingface_hub to talk to."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

NAME = "tests/model"


class Hub(contextlib.AbstractContextManager):
    """It holds one repository, NAME. `asked` has the path of each request about a model."""

    def __init__(self, home):
        self.commits, self.refs, self.asked = {}, {}, []
        self.token = None  # if it is set, the repository is private
        self.is_silent, self._is_answering = False, threading.Event()
        self.silent_on = ()  # the ends of the paths that get no answer
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.env = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_CACHE": f"{home}/hub"}
        self.env |= {"HF_TOKEN": "", "HF_HUB_OFFLINE": "0"}
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def push(self, folder, ref="main"):
        """Commits a folder's files, and returns the commit."""
        commit = hashlib.sha1(bytes(len(self.commits))).hexdigest()
        self.commits[commit] = {it.name: it.read_bytes() for it in Path(folder).iterdir()}
        self.refs[ref] = commit
        return commit

    def answer(self, path, authorization):
        """Returns a status, headers and a body."""
        route = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (found := re.fullmatch(route, path)) or found[1].startswith("api/"):
            return 404, {}, b""
        self.asked.append(path)
        if self.is_silent or path.endswith(self.silent_on):
            self._is_answering.wait()
        name, kind, revision, filename = (unquote(it or "") for it in found.groups())
        if name != NAME or (self.token and authorization != f"Bearer {self.token}"):
            return 401, {"x-error-message": "Invalid username or password."}, b""
        commit = self.refs.get(revision or "main", revision)
        if (files := self.commits.get(commit)) is None:
            return 404, {"x-error-code": "RevisionNotFound"}, b""
        ids = {it: hashlib.sha1(content).hexdigest() for it, content in files.items()}
        if kind == "resolve":
            return 200, {"x-repo-commit": commit, "etag": f'"{ids[filename]}"'}, files[filename]
        tree = [{"type": "file", "path": it, "size": len(files[it]), "oid": ids[it]} for it in ids]
        return 200, {}, json.dumps(tree if kind == "tree" else {"id": name, "sha": commit}).encode()

    def answer_again(self):
        self._is_answering.set()

    def __exit__(self, *_):
        self.answer_again()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        status, headers, body = self.server.hub.answer(path, self.headers["authorization"])
        with contextlib.suppress(ConnectionError):  # the client gave up on a silent hub
            self.send_response(status)
            for name, value in {**headers, "content-length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

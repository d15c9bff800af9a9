"""As much of the Hugging Face Hub's HTTP interface as an upload and a data set's download need, on loopback."""

import base64
import hashlib
import json
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

TOKEN = "hf_standInSecret0123456789"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.created = []
        self.commits = []
        self.files = {}
        self.refuses_commits = False
        self.private = None
        """None until the repository exists."""
        self.sent = []
        """The content of every file that was ever committed."""
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_arguments):
        pass

    def _answer(self, content, status=200):
        self._send(json.dumps(content).encode(), status, {})

    def _send(self, body, status, headers):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), "X-Repo-Commit": "0" * 40, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        if "/auth-check" in self.path and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self._answer({"error": "Invalid credentials"}, 401)
            return
        if "/resolve/" in self.path:
            content = self.server.files[self.path.rpartition("/")[2]]
            self._send(content, 200, {"ETag": f'"{_oid(content)}"'})
            return
        files = [
            {"type": "file", "path": path, "size": len(content), "oid": "0"}
            for path, content in self.server.files.items()
        ]
        self._answer(
            files if "/tree/" in self.path else {"id": "team/voice", "sha": "0" * 40, "private": self.server.private}
        )

    do_HEAD = do_GET

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith("/validate-yaml"):
            self._answer({})
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            self._answer({"error": "Invalid credentials"}, 401)
        elif self.path.endswith("/repos/create"):
            hub.created.append(json.loads(body))
            asked = hub.created[-1]
            exists = hub.private is not None
            if not exists:
                hub.private = asked.get("private") or asked.get("visibility") == "private"
            self._answer({"url": f"{hub.url}/team/{asked['name']}"}, 409 if exists else 200)
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self._answer(
                {"files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]}
            )
        elif hub.refuses_commits:
            self._answer({"error": "Over quota"}, 403)
        else:
            for entry in map(json.loads, body.splitlines()):
                kind, value = entry["key"], entry["value"]
                if kind == "header":
                    hub.commits.append(value["summary"])
                elif kind == "file":
                    hub.files[value["path"]] = base64.b64decode(value["content"])
                    hub.sent.append(hub.files[value["path"]])
                else:
                    del hub.files[value["path"]]
            self._answer({"commitUrl": f"{hub.url}/team/voice/commit/{'0' * 40}", "commitOid": "0" * 40})


class DatasetHub(ThreadingHTTPServer):
    """Serves `files` as the data set team/chats."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _DatasetHandler)
        self.url, self.files = f"http://127.0.0.1:{self.server_port}", files
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _DatasetHandler(_Handler):
    def _listing(self):
        return [
            {"type": "file", "path": name, "size": len(content), "oid": "0"}
            for name, content in self.server.files.items()
        ]

    def do_GET(self):
        path = self.path.partition("?")[0]
        if "/team/chats" not in path:
            self._send(b"", 404, {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path and (content := self.server.files.get(path.rpartition("/")[2])):
            self._send(content, 200, {"ETag": f'"{zlib.crc32(content)}"'})
        elif "/resolve/" in path or re.search(r"/tree/\w+/.", path):
            self._send(b"", 404, {"X-Error-Code": "EntryNotFound"})
        else:
            self._send(
                json.dumps(self._listing() if "/tree/" in path else {"id": "team/chats", "sha": "0" * 40}).encode(),
                200,
                {},
            )

    do_HEAD = do_GET

    def do_POST(self):
        asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self._answer([entry for entry in self._listing() if entry["path"] in asked])


class ModelHub(ThreadingHTTPServer):
    """Serves each folder given to `publish` as the newest commit of a model, and keeps the earlier ones."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _ModelHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.gated = set()
        self.asked_for_weights = threading.Event()
        self.sends_weights = threading.Event()
        self.sends_weights.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def publish(self, name, folder):
        commits = self.commits.setdefault(name, {})
        commit = f"{len(commits) + 1:040x}"
        commits[commit] = {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}
        return commit


class _ModelHandler(_DatasetHandler):
    def do_GET(self):
        hub = self.server
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        name = "/".join(parts[:2])
        if name not in hub.commits:
            self._send(b"", 404, {"X-Error-Code": "RepoNotFound"})
            return
        action = parts[2] if len(parts) > 2 else "revision"
        commit = parts[3] if len(parts) > 3 and parts[3] != "main" else max(hub.commits[name])
        files = hub.commits[name][commit]
        if action == "revision":
            self._send(json.dumps({"id": name, "sha": commit}).encode(), 200, {})
        elif action == "tree":
            listing = [
                {"type": "file", "path": path, "size": len(files[path]), "oid": _oid(files[path])} for path in files
            ]
            self._send(json.dumps(listing).encode(), 200, {})
        elif name in hub.gated:
            self._send(b"", 403, {"X-Error-Code": "GatedRepo"})
        elif parts[4] not in files:
            self._send(b"", 404, {"X-Error-Code": "EntryNotFound"})
        else:
            if parts[4] == "model.safetensors":
                hub.asked_for_weights.set()
                hub.sends_weights.wait()
            self._send(files[parts[4]], 200, {"ETag": f'"{_oid(files[parts[4]])}"', "X-Repo-Commit": commit})

    do_HEAD = do_GET


def _oid(content):
    return hashlib.sha1(content).hexdigest()


def use_hub(url, _rank):
    import datasets
    import huggingface_hub.constants as hub

    hub.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = datasets.config.HF_DATASETS_OFFLINE = False
    hub.ENDPOINT = datasets.config.HF_ENDPOINT = url
    hub.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"

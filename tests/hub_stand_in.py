"""As much of the Hugging Face Hub's HTTP interface as an upload needs, on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_standInSecret0123456789"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.created = []
        self.commits = []
        self.files = {}
        self.refuses_commits = False
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_arguments):
        pass

    def _answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if "/auth-check" in self.path and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self._answer({"error": "Invalid credentials"}, 401)
            return
        files = [
            {"type": "file", "path": path, "size": len(content), "oid": "0"}
            for path, content in self.server.files.items()
        ]
        self._answer(files if "/tree/" in self.path else {"id": "team/voice", "sha": "0" * 40})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith("/validate-yaml"):
            self._answer({})
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            self._answer({"error": "Invalid credentials"}, 401)
        elif self.path.endswith("/repos/create"):
            hub.created.append(json.loads(body))
            self._answer({"url": f"{hub.url}/team/{hub.created[-1]['name']}"})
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
                else:
                    del hub.files[value["path"]]
            self._answer({"commitUrl": f"{hub.url}/team/voice/commit/{'0' * 40}", "commitOid": "0" * 40})

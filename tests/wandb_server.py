"""A loopback stand-in for W&B's server, with just enough of it for the real client to log, resume and upload."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # History rows by their line, as the server keeps them, and uploads by name.
        self.history, self.uploads = {}, {}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def query(self, variables):
        project = {"name": "hclbr", "entity": {"name": "team"}}
        run = {"id": "run", "name": variables.get("name"), "project": project, "historyLineCount": len(self.history)}
        tail = [json.dumps(self.history[max(self.history)])] if self.history else []
        run |= {"historyTail": json.dumps(tail), "eventsTail": "[]", "summaryMetrics": "{}", "config": "{}"}
        run |= {"wandbConfig": '{"t": 1}', "logLineCount": 0, "eventsLineCount": 0}
        given = variables | variables.get("input", {})
        names = [file["name"] for file in given.get("artifactFiles", ())] or given.get("files", [])
        files = [{"name": name, "uploadUrl": f"{self.url}/{name}", "uploadHeaders": []} for name in names]
        artifact = {"id": "artifact", "state": "PENDING", "artifactSequence": {}}
        manifest = {"id": "manifest", "file": {"uploadUrl": f"{self.url}/manifest", "uploadHeaders": []}}
        return {
            "viewer": {"id": "user", "entity": "team", "username": "user", "teams": {"edges": []}},
            "model": {"bucket": run if self.history else None},
            "upsertBucket": {"bucket": run},
            "createRunFiles": {"runID": "run", "uploadHeaders": [], "files": files},
            "createArtifact": {"artifact": artifact},
            "commitArtifact": {"artifact": artifact},
            "createArtifactManifest": {"artifactManifest": manifest},
            "createArtifactFiles": {
                "files": {"edges": [{"node": file | {"artifact": artifact, "storagePath": "p"}} for file in files]}
            },
        }


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _answer(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def do_PUT(self):
        self.server.uploads[self.path[1:]] = self._body()
        self._answer({})

    def do_POST(self):
        body = self._body()
        request = json.loads(body) if self.path.endswith(("graphql", "file_stream")) else {}
        if lines := request.get("files", {}).get("wandb-history.jsonl"):
            self.server.history |= dict(enumerate(map(json.loads, lines["content"]), lines["offset"]))
        self._answer({"data": self.server.query(request.get("variables") or {})})

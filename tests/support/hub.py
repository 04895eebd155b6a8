"""Just enough of the Hub's API, on loopback: a folder for each commit, and a file `main` that names the newest."""

import base64
import json
import re
from urllib.parse import parse_qs, unquote

from tests.support.server import Handler


class Hub(Handler):
    def json(self, value):
        self.answer(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def entry(self, root, path):
        return {
            "type": "file" if path.is_file() else "directory",
            "path": str(path.relative_to(root)),
            "size": path.stat().st_size,
            "oid": "0" * 40,
        }

    def do_GET(self):
        path, _, query = unquote(self.path).partition("?")
        found = re.fullmatch(r"(?:/api)?/datasets/owner/(\w+)(?:/([\w-]+))?(?:/(\w+))?/?(.*)", path)
        if not found:
            return self.answer(404)
        name, action, revision, rest = found.groups()
        commit = (self.server.folder / "main").read_text() if revision in (None, "main") else revision
        root = self.server.folder / commit
        if name == "gated" and action not in (None, "revision"):
            return self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        if action in (None, "revision", "auth-check"):
            return self.json({"id": f"owner/{name}", "sha": commit, "siblings": []})
        if action == "paths-info":
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            wanted = json.loads(body)["paths"] if body.startswith("{") else parse_qs(body)["paths"]
            return self.json([self.entry(root, root / item) for item in wanted if (root / item).exists()])
        if not (root / rest).exists():
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if action == "tree":
            return self.json(
                [
                    self.entry(root, item)
                    for item in sorted((root / rest).glob("**/*" if "recursive=true" in query.lower() else "*"))
                ]
            )
        return self.send_file(root / rest, {"X-Repo-Commit": commit, "ETag": '"0"'})

    do_HEAD = do_POST = do_GET


class Uploads(Handler):
    """Takes a commit, and writes its files into the folder."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, body))
        reply = {
            "url": f"{self.server.url}/owner/model",
            "commitUrl": f"{self.server.url}/owner/model/commit/{'c' * 40}",
            "commitOid": "c" * 40,
        }
        if "/preupload/" in self.path:
            reply["files"] = [
                {"path": item["path"], "uploadMode": "regular", "shouldIgnore": False}
                for item in json.loads(body)["files"]
            ]
        for line in map(json.loads, body.splitlines()) if "/commit/" in self.path else ():
            if line["key"] == "file":
                (self.server.folder / line["value"]["path"]).write_bytes(base64.b64decode(line["value"]["content"]))
        self.answer(200, json.dumps(reply).encode(), {"Content-Type": "application/json"})

"""A stand-in for the Hugging Face Hub on loopback. It answers as the client's source expects.

Large files go by Git LFS. The real Hub also offers Xet, which the tests turn off.
"""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "a-made-up-token"


def sha1(content):
    return hashlib.sha1(content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.large_files = {}, set(), {}
        self.received = []  # the method, path, headers and body of each request, as bytes

    def revision(self, repo):
        return sha1(repr(sorted(self.repos[repo].items())).encode())


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def answer(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.received.append(f"{self.command} {self.path}\n{self.headers}".encode() + body)
        logged_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if self.command == "PUT":  # the address is the permission, as with S3
            hub.large_files[hashlib.sha256(body).hexdigest()] = body
            return self.reply(b"")
        if self.command == "POST" and not logged_in:
            return self.reply({"error": "Invalid username or password."}, 401)
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        repo, verb, rest = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/(\w+)/(.*))?", path
        ).groups()
        if repo not in hub.repos or (repo in hub.private and not logged_in):
            return self.reply({}, 401, {"X-Error-Code": "RepoNotFound"})
        return getattr(self, verb or "describe")(repo, rest, body)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def create(self, asked):
        hub, repo = self.server, "{organization}/{name}".format(**asked)
        if not (exists := repo in hub.repos):
            hub.repos[repo] = {}
            hub.private |= {repo} if asked.get("visibility") == "private" else set()
        self.reply({"url": f"{hub.url}/{repo}"}, 409 if exists else 200)

    def describe(self, repo, *_):
        self.reply({"id": repo, "sha": self.server.revision(repo)})

    def tree(self, repo, *_):
        files = self.server.repos[repo].items()
        self.reply([{"type": "file", "path": k, "size": len(x), "oid": sha1(x)} for k, x in files])

    def resolve(self, repo, rest, _):
        revision, _, name = rest.partition("/")
        headers = {"X-Repo-Commit": self.server.revision(repo)}
        if revision not in ("main", headers["X-Repo-Commit"]):
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if (content := self.server.repos[repo].get(name)) is None:
            return self.reply({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        return self.reply(content, 200, headers | {"ETag": f'"{sha1(content)}"'})

    def preupload(self, _, __, body):
        names = [file["path"] for file in json.loads(body)["files"]]
        modes = {x: "lfs" if x.endswith((".safetensors", ".mp4")) else "regular" for x in names}
        files = [{"path": x, "uploadMode": modes[x], "shouldIgnore": False} for x in names]
        self.reply({"files": files})

    def info(self, _, __, body):  # LFS's batch call, at REPO.git/info/lfs/objects/batch
        actions = {"upload": {"href": f"{self.server.url}/storage"}}
        self.reply({"objects": [x | {"actions": actions} for x in json.loads(body)["objects"]]})

    def commit(self, repo, _, body):
        hub, files = self.server, self.server.repos[repo]
        for line in map(json.loads, body.splitlines()):
            kind, change = line["key"], line["value"]
            if kind == "file":
                files[change["path"]] = base64.b64decode(change["content"])
            elif kind == "lfsFile":
                files[change["path"]] = hub.large_files[change["oid"]]
            elif kind == "deletedFile":
                del files[change["path"]]
        oid = hub.revision(repo)
        self.reply({"commitOid": oid, "commitUrl": f"{hub.url}/{repo}/commit/{oid}"})

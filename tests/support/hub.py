"""As much of the Hub's HTTP interface as uploads and downloads use."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from posixpath import dirname
from urllib.parse import unquote, urlsplit

TOKEN, READ_TOKEN = "hf_writeTokenOfTheTests", "hf_readTokenOfTheTests"
COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.files, self.blobs = {}, {}, {}  # the first two by repository
        self.commits, self.requests, self.refuse_commits = [], [], False
        self.revisions = {}  # by repository, and then by name and by commit
        self.failing = None  # requests whose path holds this get a server's error

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def add(self, repo, files, private=False):
        self.private[repo], self.files[repo] = private, files

    def add_revision(self, repo, name, commit, files):
        self.revisions.setdefault(repo, {}).update(dict.fromkeys((name, commit), (commit, files)))


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle_any(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        hub.requests.append(path)
        if hub.failing is not None and hub.failing in path:
            return self.reply({"error": "Try again later"}, 507)  # one that the client does not retry
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = body
            return self.reply({})
        if token not in (TOKEN, READ_TOKEN):
            return self.reply({"error": f"Invalid credentials {token}"}, 401)
        if path == "/api/whoami-v2":
            return self.reply({"name": "tester", "type": "user", "orgs": []})
        if (self.command == "POST" or path.endswith("/write")) and token != TOKEN:
            return self.reply({"error": "This token is read-only"}, 403)
        if path == "/api/validate-yaml":
            return self.reply({"errors": [], "warnings": []})
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            upload = [{**o, "actions": {"upload": {"href": f"{hub.url}/blobs/{o['oid']}"}}} for o in objects]
            return self.reply({"objects": upload})
        found = re.match(r"/(?:api/)?(?:models/|datasets/|spaces/)?([^/]+/[^/]+)(.*)", path)
        if not found or found[1] not in hub.files:
            return self.reply({"error": "Repository not found"}, 404, **{"X-Error-Code": "RepoNotFound"})
        return self.repository(found[1], found[2], body)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def create(self, asked):
        repo = f"{asked['organization']}/{asked['name']}"
        if asked["organization"] != "tester":
            return self.reply({"error": "You cannot create a repository in this namespace"}, 403)
        exists = repo in self.server.files
        if not exists:
            self.server.add(repo, {}, asked.get("private") or asked.get("visibility") == "private")
        return self.reply({"url": f"{self.server.url}/{repo}"}, 409 if exists else 200)

    def repository(self, repo, rest, body):
        hub, commit, files = self.server, COMMIT, self.server.files[repo]
        asked = re.search("/(?:resolve|tree|revision)/([^/]+)", urlsplit(self.path).path)
        if asked and (revision := unquote(asked[1])) not in ("main", COMMIT):
            if revision not in hub.revisions.get(repo, {}):
                return self.reply({"error": "Revision not found"}, 404, **{"X-Error-Code": "RevisionNotFound"})
            (commit, files), rest = hub.revisions[repo][revision], rest.replace(revision, "main", 1)
        if rest.startswith("/resolve/"):
            content = files.get(rest.split("/", 3)[3])
            if content is None:
                return self.reply({"error": "Entry not found"}, 404, **{"X-Error-Code": "EntryNotFound"})
            return self.reply(content, ETag=f'"{hashlib.sha1(content).hexdigest()}"', **{"X-Repo-Commit": commit})
        entries = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
        entries += [{"type": "directory", "path": name, "oid": COMMIT} for name in {dirname(n) for n in files} - {""}]
        if rest.startswith("/tree/"):
            folder, deep = "".join(rest.split("/", 3)[3:]), "recursive=true" in self.path.lower()
            inside = [entry for entry in entries if entry["path"].startswith(folder and f"{folder}/")]
            return self.reply([entry for entry in inside if deep or dirname(entry["path"]) == folder])
        if rest.startswith("/paths-info/"):
            return self.reply([entry for entry in entries if entry["path"] in unquote(body.decode())])
        if rest.startswith("/preupload/"):
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith((".safetensors", ".npz")) else "regular" for name in names}
            return self.reply(
                {"files": [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in modes.items()]}
            )
        if rest.startswith("/commit/"):
            if hub.refuse_commits:
                return self.reply({"error": "Storage quota exceeded"}, 400)
            for line in map(json.loads, body.splitlines()):
                value = line["value"]
                if line["key"] == "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                elif line["key"] == "lfsFile":
                    files[value["path"]] = hub.blobs[value["oid"]]
                elif line["key"] == "deletedFile":
                    del files[value["path"]]
            hub.commits.append(repo)
            return self.reply({"commitUrl": f"{hub.url}/{repo}/commit/{COMMIT}", "commitOid": COMMIT})
        return self.reply({"id": repo, "private": hub.private[repo], "sha": commit})

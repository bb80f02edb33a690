"""A Hub for data sets and models, with a second origin as its CDN."""

import base64
import hashlib
import json
import re
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.servers.base import Server

TOKEN = "hf_loopbackSecretToken"
LFS_FROM = 1000  # Smaller files are kept in git.


class Seen(NamedTuple):
    kind: str  # api, resolve, cdn or upload
    path: str
    range: str | None
    authorization: str | None


@dataclass
class Repo:
    card: dict | None = None
    gated: bool = False
    private: bool = False
    refs: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)  # Each maps paths to their content and sha256.


class Hub:
    """`delay` is added to each request. `interfere(exchange, kind)` may answer one itself, and then returns True."""

    def __init__(self, tls=None):
        self.repos, self.blobs, self.seen = {}, {}, []
        self.delay, self.page_size, self.interfere = 0, 1000, None
        self._hub, self._cdn, self._stack = Server(self._answer, tls), Server(self._deliver, tls), ExitStack()
        self.url, self.cdn_url = self._hub.url, self._cdn.url

    def __enter__(self):
        self._stack.enter_context(self._hub)
        self._stack.enter_context(self._cdn)
        return self

    def __exit__(self, *_):
        self._stack.close()

    def publish(self, name, files, ref="main", **settings):
        """Commit these files, and no others, to a ref. Returns the commit."""
        repo = self.repos.setdefault(name, Repo())
        vars(repo).update(settings)
        tree = {path: (data, hashlib.sha256(data).hexdigest()) for path, data in sorted(files.items())}
        commit = hashlib.sha1(repr([name, ref, [(path, sha) for path, (_, sha) in tree.items()]]).encode()).hexdigest()
        repo.refs[ref], repo.commits[commit] = commit, tree
        self.blobs |= {sha: data for data, sha in tree.values()}
        return commit

    def requests(self, kind):
        return [seen for seen in self.seen if seen.kind == kind]

    def _intercepted(self, exchange, kind):
        headers = exchange.headers
        self.seen.append(Seen(kind, urlsplit(exchange.path).path, headers["Range"], headers["Authorization"]))
        time.sleep(self.delay)
        return self.interfere and self.interfere(exchange, kind)

    def _deliver(self, exchange):
        if not self._intercepted(exchange, "cdn"):
            exchange.reply_file(self.blobs[urlsplit(exchange.path).path[1:]], {"ETag": '"not-the-sha256"'})

    def _receive(self, exchange, data, send, refuse):
        """An upload as huggingface_hub makes it without Xet: large files by LFS, and then a commit."""
        path = urlsplit(exchange.path).path
        if exchange.command == "PUT":
            self.blobs[path.rpartition("/")[2]] = data
            return send({})
        if exchange.headers["Authorization"] != f"Bearer {TOKEN}":
            return refuse(401, "Unauthorized")
        if path == "/api/repos/create":
            asked = json.loads(data)
            name = f"{asked['organization']}/{asked['name']}"
            if name not in self.repos:
                self.publish(name, {}, private=asked.get("private") or asked.get("visibility") == "private")
            return send({"url": f"{self.url}/datasets/{name}"})
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(data)["objects"]
            links = [{"actions": {"upload": {"href": f"{self.url}/lfs/{one['oid']}"}}} for one in objects]
            return send({"transfer": "basic", "objects": [one | link for one, link in zip(objects, links)]})
        name, action, ref = re.fullmatch(r"/api/datasets/([^/]+/[^/]+)/(\w+)/(.*)", path).groups()
        if action == "preupload":
            modes = {
                file["path"]: "lfs" if file["size"] >= LFS_FROM else "regular" for file in json.loads(data)["files"]
            }
            return send({"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]})
        files = self.files(name, ref)
        for line in map(json.loads, data.splitlines()[1:]):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = (
                    self.blobs[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
                )
        commit = self.publish(name, files, ref)
        send({"commitUrl": f"{self.url}/datasets/{name}/commit/{commit}", "commitOid": commit})

    def files(self, name, ref="main"):
        repo = self.repos[name]
        return {path: data for path, (data, _) in repo.commits[repo.refs[ref]].items()}

    def _answer(self, exchange):
        def refuse(status, code):
            exchange.reply(status, json.dumps({"error": code}).encode(), {"X-Error-Code": code})

        def send(value, headers=None):
            exchange.reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"} | (headers or {}))

        url = urlsplit(exchange.path)
        if exchange.command in ("POST", "PUT"):
            data = exchange.body()
            return self._intercepted(exchange, "upload") or self._receive(exchange, data, send, refuse)
        if self._intercepted(exchange, "api" if re.match("/api/(datasets|models)/", url.path) else "resolve"):
            return
        pattern = r"(/api/resolve-cache|/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/([\w-]+)(?:/([^/]+)(?:/(.*))?)?)?"
        match = re.fullmatch(pattern, url.path)
        login = exchange.headers["Authorization"]
        repo, allowed = match and self.repos.get(match[2]), login == f"Bearer {TOKEN}"
        if not repo or (repo.private and not allowed):
            return refuse(404 if allowed else 401, "RepoNotFound")
        action, revision, path = match[3] or "revision", unquote(match[4] or "main"), unquote(match[5] or "")
        if repo.gated and not allowed and action in ("auth-check", "resolve"):
            return refuse(403 if login else 401, "GatedRepo")
        commit = repo.refs.get(revision, revision)
        if commit not in repo.commits:
            return refuse(404, "RevisionNotFound")
        tree = repo.commits[commit]
        if action in ("revision", "auth-check"):
            gated, siblings = repo.gated and "auto", [{"rfilename": name} for name in tree]
            siblings = siblings if "/models/" in url.path else siblings[:2]  # As for a large data set.
            return send({"id": match[2], "sha": commit, "gated": gated, "cardData": repo.card, "siblings": siblings})
        if action == "tree":
            query = {name: values[0] for name, values in parse_qs(url.query).items()}
            entries = _entries(tree, path, query.get("recursive", "").lower() == "true", repo.gated and not allowed)
            if path and not entries:
                return refuse(404, "EntryNotFound")
            stop = int(query.get("cursor", 0)) + self.page_size
            link = f'<{self.url}{url.path}?recursive={query.get("recursive")}&cursor={stop}>; rel="next"'
            return send(entries[stop - self.page_size : stop], {"Link": link} if stop < len(entries) else None)
        if path not in tree:
            return refuse(404, "EntryNotFound")
        data, sha256 = tree[path]
        headers = {"X-Repo-Commit": commit, "X-Linked-Size": len(data)}
        if len(data) >= LFS_FROM:
            location = f"{self.cdn_url}/{sha256}?Expires=1&Signature=cdnSecret"
            return exchange.reply(302, b"", headers | {"Location": location, "X-Linked-ETag": f'"{sha256}"'})
        headers["ETag"] = f'"{_git_oid(data)}"'
        if match[1]:
            return exchange.reply_file(data, headers)
        location = f"/api/resolve-cache/datasets/{match[2]}/resolve/{commit}/{quote(path)}"
        return exchange.reply(307, b"", headers | {"Location": location})


def _git_oid(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


def _entries(tree, folder, recursive, masked):
    entries, prefix = {}, folder and f"{folder}/"
    for path, (data, sha256) in tree.items():
        if path.startswith(prefix):
            *folders, _ = path[len(prefix) :].split("/")
            for depth in range(1, len(folders) + 1 if recursive else min(len(folders), 1) + 1):
                name = prefix + "/".join(folders[:depth])
                entries[name] = {"type": "directory", "path": name, "oid": "0" * 40, "size": 0}
            if recursive or not folders:
                is_lfs = len(data) >= LFS_FROM
                oid = _git_oid(sha256.encode() if is_lfs else data)
                entries[path] = {"type": "file", "path": path, "oid": oid, "size": len(data)}
                if is_lfs:
                    entries[path]["lfs"] = {
                        "oid": "*" * 64 if masked else sha256,
                        "size": len(data),
                        "pointerSize": 134,
                    }
    return list(entries.values())

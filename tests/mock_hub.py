"""A server on 127.0.0.1 that answers as the Hugging Face Hub does, for the repositories that a test gives it."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_made_up_for_the_tests"
_LISTING = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)(/revision/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


@dataclass
class Repository:
    # This maps each revision to its files, and those to their bytes.
    revisions: dict
    access: str = "public"
    # The connection is closed half way through these files, and at once when a download of them is resumed.
    broken: set = field(default_factory=set)


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.clear()

    def clear(self):
        self.repositories = {}
        self.requests = []
        self.downloads = []
        self.is_down = False

    def add(self, name, files, **settings):
        self.repositories[name] = Repository({"main": files}, **settings)
        return self.repositories[name]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        hub.requests.append(path)
        if hub.is_down:
            return self.answer(503)
        asked = _LISTING.fullmatch(path) or _FILE.fullmatch(path)
        if not asked:
            return self.answer(404)
        repository = hub.repositories.get(asked["name"])
        has_token = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if repository is None or (repository.access == "private" and not has_token):
            return self.answer(404 if has_token else 401, {"X-Error-Code": "RepoNotFound"})
        by_commit = {commit_of(files): files for files in repository.revisions.values()}
        files = (repository.revisions | by_commit).get(unquote(asked["revision"] or "main"))
        if files is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if asked.re is _LISTING:
            info = {"id": asked["name"], "sha": commit_of(files), "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, body=json.dumps(info).encode())
        # Anyone may list a gated repository.
        if repository.access == "gated" and not has_token:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        name = unquote(asked["file"])
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            hub.downloads.append(name)
        headers = {"X-Repo-Commit": commit_of(files), "ETag": f'"{hashlib.sha256(files[name]).hexdigest()}"'}
        self.answer(200, headers, files[name], name in repository.broken)

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b"", is_broken=False):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            cut = 0 if "Range" in self.headers else len(body) // 2
            self.wfile.write(body[:cut] if is_broken else body)

    def log_message(self, *arguments):
        pass

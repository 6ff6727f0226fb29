"""A stand-in for the Hugging Face hub, which answers inside this process."""

import hashlib
import json
import re

from huggingface_hub.utils import _http

# The hub's client has moved from one to the other.
httpx = getattr(_http, "httpx2", None) or _http.httpx


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class Repository:
    """Serves a folder for each branch, and notes in `fetched` each (branch, file) that is asked for."""

    def __init__(self, **branches):
        self.commits = {branch: hashlib.sha1(branch.encode()).hexdigest() for branch in branches}
        self.folders, self.fetched = branches, set()

    def __call__(self, request):
        asked = re.search(r"/(resolve|revision|tree)/([^/]+)/?(.*)", request.url.path)
        kind, revision, file = asked.groups() if asked else ("revision", "main", "")
        branch = next(name for name, commit in self.commits.items() if revision in (name, commit))
        headers = {"X-Repo-Commit": self.commits[branch]}
        if kind == "revision":
            return httpx.Response(200, json={"id": "someone/model", "sha": self.commits[branch], "siblings": []})
        if not (path := self.folders[branch] / file).is_file():
            return httpx.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        self.fetched.add((branch, file))
        content = path.read_bytes()
        headers |= {"ETag": hashlib.sha256(content).hexdigest(), "Content-Length": str(len(content))}
        return httpx.Response(200, headers=headers, content=content if request.method == "GET" else b"")

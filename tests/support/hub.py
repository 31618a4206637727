"""A stand-in for the Hugging Face Hub that serves folders as repositories, and records the downloads.

Its state is in files, so that a test can steer and read one that runs in the test cluster's network:
python -m tests.support.hub FOLDER ADDRESS.
"""

import contextlib
import hashlib
import json
import shutil
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "c" * 40
TOKEN = "hf_token_of_the_test_hub"


class FolderHub:
    """Serves `folder`/repositories/ORG/NAME. Every revision is `COMMIT`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def publish(self, name, source):
        """Copies a folder to be the repository `name`, and returns the copy."""
        return shutil.copytree(source, self.folder / "repositories" / name)

    def switch(self, name, on=True):
        """Sets a behaviour: `gated`, or `hold-FILE` or `damage-FILE` for the downloads of a file."""
        if on:
            (self.folder / name).touch()
        else:
            (self.folder / name).unlink()

    def requests(self):
        """Returns the method, the path and the client's address of each request so far."""
        log = self.folder / "log"
        return [tuple(line.split()) for line in log.read_text().splitlines()] if log.exists() else []

    def downloads(self):
        """Returns how often the download of each file has begun."""
        paths = (path for method, path, _ in self.requests() if method == "GET" and "/resolve/" in path)
        return Counter(path.rpartition("/")[2] for path in paths)

    @contextlib.contextmanager
    def serving(self, host="127.0.0.1"):
        """Starts the server, and yields its URL."""
        handler = type("Handler", (HubHandler,), {"folder": self.folder})
        with ThreadingHTTPServer((host, 0), handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield f"http://{host}:{server.server_port}"
            finally:
                server.shutdown()


class HubHandler(BaseHTTPRequestHandler):
    folder: Path

    def respond(self):
        path = self.path.partition("?")[0]
        with (self.folder / "log").open("a") as log:
            print(self.command, path, self.client_address[0], file=log)
        organisation, name, action, *rest = path.removeprefix("/api/models").strip("/").split("/") + [""] * 3
        repository = self.folder / "repositories" / organisation / name
        if (self.folder / "gated").exists() and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.send(401, {"X-Error-Code": "GatedRepo"})
        elif action == "tree":
            self.send(200, {}, json.dumps([_listing(file) for file in repository.iterdir()]).encode())
        elif action == "resolve" and (file := repository / rest[1]).is_file():
            content = file.read_bytes()
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
            is_damaged = (self.folder / f"damage-{file.name}").exists()
            self.send(200, headers, content[:-1] + bytes([content[-1] ^ is_damaged]), f"hold-{file.name}")
        else:
            self.send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})

    do_GET = do_HEAD = respond

    def send(self, status, headers, body=b"", hold="hold"):
        """Sends a response. While the switch `hold` is on, its body only trickles."""
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        with contextlib.suppress(ConnectionError):
            while (self.folder / hold).exists() and len(body) > 1:
                self.wfile.write(body[:1])
                body = body[1:]
                time.sleep(0.1)
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _listing(file):
    content = file.read_bytes()
    item = {"type": "file", "path": file.name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 128}
    return item | {"lfs": large} if file.suffix == ".safetensors" else item


if __name__ == "__main__":
    with FolderHub(sys.argv[1]).serving(sys.argv[2]) as url:
        print(url, flush=True)
        sys.stdin.read()

"""A loopback HTTP server that substitutes for GitHub, the Hugging Face hub and DIV2K's host."""

import contextlib
import hashlib
import http.server
import threading
import urllib.parse


class FileServer(http.server.ThreadingHTTPServer):
    """Serves `files`, a dict of bytes by URL path or by file name, with range requests.

    Each GET first takes one of `faults`, if any is left: a status code to answer with, or a
    function that writes a part of the body. `requests` logs each GET's path and range offset.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.faults, self.requests = {}, [], []


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_headers(offset=0)

    def do_GET(self):
        offset = int(self.headers.get("Range", "0").removeprefix("bytes=").rstrip("-"))
        self.server.requests.append((self.path, offset))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int):
            self.send_error(fault)
        elif body := self.send_headers(offset):
            if fault:
                fault(self.wfile, body)
            else:
                self.wfile.write(body)

    def send_headers(self, offset):
        """Send the headers of the requested file, and return its bytes from `offset` on."""
        path, files = urllib.parse.unquote(self.path[1:]), self.server.files
        content = files.get(path, files.get(path.rpartition("/")[2]))
        if content is None or offset >= len(content):
            return self.send_error(404 if content is None else 416)
        self.send_response(206 if offset else 200)
        if offset:
            self.send_header("Content-Range", f"bytes {offset}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Length", len(content) - offset)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", self.path.split("/")[-2])
        self.end_headers()
        return content[offset:]

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve_files(monkeypatch):
    """Yield a running FileServer that replaces GitHub, with downloads allowed."""
    with FileServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr("eusr_tf.storage.downloads.HOST", server.url)
        monkeypatch.setenv("EUSR_OFFLINE", "0")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        # The hub reads its timeouts from the environment, where they may be out of range.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 10)
        monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 1024)
        yield server
        server.shutdown()

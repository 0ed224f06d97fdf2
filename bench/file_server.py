"""An HTTP server on loopback that serves a folder by range, for benchmarks and tests."""

import contextlib
import http.server
import multiprocessing
import re
import socket
import time
from pathlib import Path
from urllib.parse import unquote


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        time.sleep(self.server.latency)
        path = self.server.folder / unquote(self.path).lstrip("/")
        if not path.is_file():
            self.send_error(404)
            return
        size = path.stat().st_size
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, end = (int(wanted[1]), min(int(wanted[2]) + 1, size)) if wanted else (0, size)
        self.answer(path, start, end, partial=bool(wanted))

    do_HEAD = do_GET

    def answer(self, path, start, end, partial, sent=None):
        """With `sent`, the connection is dropped after that many bytes."""
        self.send_response(206 if partial else 200)
        self.send_header("Content-Length", str(end - start))
        self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        if partial:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{path.stat().st_size}")
        self.end_headers()
        if self.command == "GET" and (count := end - start if sent is None else sent):
            with path.open("rb") as file, contextlib.suppress(ConnectionError):
                self.connection.sendfile(file, start, count)
        self.close_connection |= sent is not None

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = socket.SOMAXCONN

    def handle_error(self, *_):
        """A client that ends with a connection open is no fault."""


@contextlib.contextmanager
def serving(folder, latency=0.0, handler=Handler):
    """Yields the folder's URL. The server is a process of its own."""
    with Server(("127.0.0.1", 0), handler) as server:
        server.folder, server.latency = Path(folder), latency
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        url = f"http://127.0.0.1:{server.server_port}"
    try:
        yield url
    finally:
        process.kill()
        process.join()

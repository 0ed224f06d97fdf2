"""A file server that first gives the answers that a test has laid out for it."""

import json
import re
import threading

from bench.file_server import Handler

PAGE = (200, {"Content-Type": "text/html"}, "<html>Try later")


def next_answers(folder, *answers):
    """Each is a status, headers and a body, or None for the right one. It clears the log too."""
    (folder / ".answers").write_text(json.dumps(answers))
    (folder / ".requests").write_text("")


def requests_to(folder):
    """The path of each, and the size of its range."""
    return [json.loads(line) for line in (folder / ".requests").read_text().splitlines()]


class Scripted(Handler):
    lock = threading.Lock()

    def do_GET(self):
        script = self.server.folder / ".answers"
        first, last = map(int, re.findall(r"\d+", self.headers.get("Range", "0-0")))
        with self.lock, (self.server.folder / ".requests").open("a") as log:
            print(json.dumps([self.path, last + 1 - first]), file=log)
            answer, *rest = (json.loads(script.read_text()) if script.exists() else []) or [None]
            script.write_text(json.dumps(rest))
        if answer is None:
            self.path = self.path.partition("?")[0]
            return super().do_GET()
        status, headers, body = answer
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

"""nginx, serving one folder. The first part of a path may choose another way to serve it."""

import json
import socket
import subprocess
import urllib.request

from tests.support import wait_until

PASSWORD, SIGNING_KEY = "p@ss/word", "dummy"
_CONFIGURATION = """
daemon off; master_process off; pid {home}/pid; events {{}}
http {{
    client_body_temp_path {home}; proxy_temp_path {home}; fastcgi_temp_path {home};
    uwsgi_temp_path {home}; scgi_temp_path {home};
    log_format json escape=json
        '{{"uri": "$request_uri", "bytes": $body_bytes_sent, "key": "$http_authorization"}}';
    access_log {home}/log json;
    limit_req_zone $server_port zone=all:1m rate=1r/s;
    server {{
        listen 127.0.0.1:{plain} reuseport; listen 127.0.0.1:{secure} ssl reuseport;
        ssl_certificate {home}/certificate.pem; ssl_certificate_key {home}/key.pem;
        root {folder}; autoindex on; gzip on; gzip_types *; gzip_min_length 1;
        location /no-etag/ {{ alias {folder}/; etag off; }}
        location /no-ranges/ {{ alias {folder}/; max_ranges 0; }}
        location /private/ {{ alias {folder}/; auth_basic on; auth_basic_user_file {home}/users; }}
        location /limited/ {{
            alias {folder}/; limit_req zone=all burst=3 nodelay; limit_req_status 429;
            add_header Retry-After 2 always;
        }}
        location /signed/ {{
            alias {folder}/; secure_link $arg_signature;
            secure_link_md5 "$request_method $signed_part {key}";
            if ($secure_link != 1) {{ return 403; }}
        }}
    }}
    map $request_uri $signed_part {{ "~^(.*)&signature=" $1; }}
}}
"""


def _reserve_port():
    """It stays ours while the socket is open, and nginx may listen on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class Nginx:
    def __init__(self, program, folder, home):
        self._reserved = {"plain": _reserve_port(), "secure": _reserve_port()}
        ports = {name: holder.getsockname()[1] for name, holder in self._reserved.items()}
        self.url = f"http://127.0.0.1:{ports['plain']}"
        self.secure_url = f"https://127.0.0.1:{ports['secure']}"
        self.certificate, self._log = home / "certificate.pem", home / "log"
        openssl = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj"
            " /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
        )
        subprocess.run(openssl.split(), cwd=home, check=True, capture_output=True)
        (home / "users").write_text(f"me:{{PLAIN}}{PASSWORD}\n")
        text = _CONFIGURATION.format(home=home, folder=folder, key=SIGNING_KEY, **ports)
        (home / "nginx.conf").write_text(text)
        self._process = subprocess.Popen([program, "-e", "stderr", "-c", home / "nginx.conf"])
        wait_until((home / "pid").exists)  # It listens by then.

    def take_requests(self):
        """Those since the last call."""
        # nginx has one thread, so all earlier ones are in the log once it has answered this.
        urllib.request.urlopen(f"{self.url}/?flush").close()
        lines = self._log.read_text().splitlines()
        self._log.write_text("")
        return [json.loads(line) for line in lines if "?flush" not in line]

    def stop(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self.stop()
        for holder in self._reserved.values():
            holder.close()

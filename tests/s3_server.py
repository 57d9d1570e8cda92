"""A real S3 server on loopback, behind a gateway that checks signatures, injects faults and can go away.

moto checks no version 2 signature, forgets its buckets when it stops, and lets an upload be completed twice. The
gateway makes up for all three.

A fault is a function. It is given `forward`, which carries the request out and returns the Reply. It returns the Reply
to send, or None to close the connection without one.
"""

import contextlib
import datetime
import http.client
import http.server
import ipaddress
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import boto3
import botocore.auth
import botocore.config
import botocore.credentials
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

KEY, SECRET = "test-key", "test-secret-that-no-log-may-show"
TOKEN = f"{SECRET}-token"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def self_signed(host):
    """Write a certificate for `host`, with its key, and return the file's path."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    named = x509.IPAddress(ipaddress.ip_address(host)) if host[0].isdigit() else x509.DNSName(host)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(x509.SubjectAlternativeName([named]), False).sign(key, hashes.SHA256())
    pem, path = serialization.Encoding.PEM, Path("certificate.pem").absolute()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + private)
    return str(path)


@contextlib.contextmanager
def moto_server():
    """Yield its port."""
    port = free_port()
    command = [Path(sys.executable).with_name("moto_server"), "--host", "127.0.0.1", "--port", str(port)]
    small_parts = os.environ | {"S3_UPLOAD_PART_MIN_SIZE": "1"}
    with subprocess.Popen(command, env=small_parts, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:

        def is_listening():
            assert server.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_for(is_listening)
            yield port
        finally:
            server.kill()


class _Signer(botocore.auth.HmacV1Auth):
    def signature_of(self, request):
        self._get_date = lambda date=request.headers["Date"]: date
        return self.get_signature(request.command, urlsplit(request.path), request.headers)


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: dict = {}
    cut_at: int | None = None


def error(status, code):
    """Like a real server's, its message quotes what no log may show."""
    return lambda forward: Reply(status, f"<Error><Code>{code}</Code><Message>{SECRET}</Message></Error>".encode())


def edited(pattern, replacement=b""):
    def fault(forward):
        reply = forward()
        return reply._replace(body=re.sub(pattern, replacement, reply.body, flags=re.DOTALL))

    return fault


def no_fault(forward):
    return forward()


def lost_reply(forward):
    forward()


def cut_reply(forward):
    reply = forward()
    return reply._replace(cut_at=len(reply.body) // 2)


def empty_200(forward):
    return Reply(200)


error_in_200 = error(200, "InternalError")


def cut_error_in_200(forward):
    return error_in_200(forward)._replace(cut_at=0)


class _Relay(http.server.BaseHTTPRequestHandler):
    def relay(self):
        gateway, body = self.server.gateway, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.query = parse_qs(urlsplit(self.path).query, keep_blank_values=True)
        with gateway.lock:
            faults = gateway.faults.get(self.call())
            fault = self.rejection(gateway) or (faults.pop(0) if faults else no_fault)
        if reply := fault(lambda: self.forward(gateway, body)):
            self.answer(reply)

    def call(self):
        if "uploadId" in self.query:
            return {"PUT": "part", "POST": "complete", "DELETE": "abort"}[self.command]
        if "x-amz-copy-source" in self.headers:
            return "copy"
        if urlsplit(self.path).path.strip("/").count("/") == 0:
            return "list"
        return "initiate" if "uploads" in self.query else self.command.lower()

    def rejection(self, gateway):
        key, _, signature = self.headers["Authorization"].removeprefix("AWS ").partition(":")
        if key in gateway.expired:
            return error(400, "ExpiredToken")
        if (key, self.headers["x-amz-security-token"]) != (gateway.key, gateway.token):
            return error(403, "InvalidAccessKeyId")
        if signature != _Signer(botocore.credentials.Credentials(key, gateway.secret)).signature_of(self):
            return error(403, "SignatureDoesNotMatch")
        return None

    def forward(self, gateway, body):
        call, target, (upload,) = self.call(), self.path, self.query.get("uploadId", [None])
        if upload in gateway.ended_uploads:
            return error(404, "NoSuchUpload")(None)
        if call == "list":
            target += f"{'&' if self.query else '?'}max-keys={gateway.page_size}"
        # moto takes a signature with exactly four slashes for one of version 4, and fails. It is checked by now.
        headers = dict(self.headers) | {"Authorization": f"AWS {KEY}:checked"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", gateway.moto_port)) as moto:
            moto.request(self.command, target, body, headers)
            response = moto.getresponse()
            gateway.requests.append((self.command, unquote(self.path).removeprefix(f"/{gateway.name}/")))
            if call in ("complete", "abort") and response.status < 300:
                gateway.ended_uploads.add(upload)
            return Reply(response.status, response.read(), dict(response.getheaders()))

    def answer(self, reply):
        is_head = self.command == "HEAD"
        headers = reply.headers if is_head else reply.headers | {"Content-Length": len(reply.body)}
        with contextlib.suppress(ConnectionError):
            self.send_response_only(reply.status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if is_head else reply.body[: reply.cut_at])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class ServedBucket:
    """A new bucket. The product reaches it through the gateway; tests reach it directly, with boto3."""

    def __init__(self, moto_port, tls=None):
        self.moto_port, self.port, self.tls = moto_port, free_port(), tls
        self.name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.address, self.requests, self.server = f"obs://{self.name}", [], None
        self.faults, self.lock = {}, threading.Lock()
        """The faults to come, for list, head, get, put, initiate, part, complete, abort, copy, delete."""
        self.page_size, self.ended_uploads = 1000, set()
        self.key, self.secret, self.token, self.expired = KEY, SECRET, None, []
        self.environment = {
            "OBS_ENDPOINT": f"http{'s' * bool(tls)}://127.0.0.1:{self.port}",
            "OBS_ACCESS_KEY_ID": KEY,
            "OBS_SECRET_ACCESS_KEY": SECRET,
            "OBS_SECURITY_TOKEN": "",
            "OBS_CREDENTIALS_FILE": "",
        }
        self.s3 = boto3.client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{moto_port}",
            region_name="us-east-1",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(proxies={}),
        )
        self.s3.create_bucket(Bucket=self.name)
        self.come_back()

    def rotate_keys(self):
        """Let the present keys expire, and return temporary ones in the form that IAM gives them."""
        with self.lock:
            self.expired.append(self.key)
            self.key, self.secret, self.token = (f"{text}-{len(self.expired)}" for text in (KEY, SECRET, TOKEN))
        fields = {"access": self.key, "secret": self.secret, "securitytoken": self.token}
        return json.dumps({"credential": fields | {"expires_at": "2030-01-08T03:50:07.574000Z"}})

    def unfinished_uploads(self):
        return self.s3.list_multipart_uploads(Bucket=self.name).get("Uploads", [])

    def come_back(self):
        self.server = server = http.server.ThreadingHTTPServer(("127.0.0.1", self.port), _Relay)
        server.gateway = self
        if self.tls:
            server.socket = self.tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()

    def go_away(self):
        if server := self.server:
            self.server = None
            server.shutdown()
            server.server_close()

    close = go_away

    def put(self, key, data):
        self.s3.put_object(Bucket=self.name, Key=key, Body=data)

    def get(self, key):
        return self.s3.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key):
        self.s3.delete_object(Bucket=self.name, Key=key)

    def names(self, prefix=""):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return sorted(entry["Key"].removeprefix(prefix) for page in pages for entry in page.get("Contents", ()))

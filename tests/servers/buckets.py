"""Object stores on loopback, with clients that reach for nothing else: moto for S3, and a small mock of GCS."""

import base64
import hashlib
import json
import os
import re
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from tests.servers.base import Server


def s3_environment(url):
    settings = {
        "ENDPOINT_URL": url,
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
    }
    return {f"AWS_{name}": value for name, value in settings.items()}


def gcs_environment(url):
    # The last keeps gcsfs from asking Google's own gRPC service about the bucket. It is read on import.
    own = {"STORAGE_EMULATOR_HOST": url, "FSSPEC_GS_TOKEN": "anon", "NO_GCE_CHECK": "true"}
    return own | {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}


@contextmanager
def moto_s3():
    """A boto3 client of the store that this process and its children use. Its buckets last as long as the process."""
    import boto3
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in s3_environment(f"http://127.0.0.1:{server.get_host_and_port()[1]}").items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield boto3.Session().client("s3")
        s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


class Gcs(Server):
    """One bucket, by the JSON API. `objects` maps names to bytes, and `readers` has the User-Agent of each download."""

    def __init__(self):
        super().__init__(self._answer)
        self.objects, self.readers, self._sessions = {}, set(), {}

    def _item(self, name):
        digest = hashlib.md5(data := self.objects[name]).digest()
        details = {"size": len(data), "generation": digest.hex(), "md5Hash": base64.b64encode(digest).decode()}
        return {"kind": "storage#object", "name": name, "bucket": "bucket"} | details

    def _upload(self, exchange, query):
        data, name = exchange.body(), query.get("session")
        if query.get("uploadType") == "resumable":
            self._sessions[name := json.loads(data)["name"]] = b""
            return exchange.reply(200, b"", {"Location": f"{self.url}/upload/storage/v1/b/bucket/o?session={name}"})
        if name:
            self._sessions[name] += data
            if len(self._sessions[name]) < int(exchange.headers["Content-Range"].rpartition("/")[2]):
                return exchange.reply(308, b"", {"Range": f"bytes=0-{len(self._sessions[name]) - 1}"})
            self.objects[name] = self._sessions.pop(name)
        else:
            head, content = re.fullmatch(rb"(?s).*?\n\n(\{.*?\})\n--.*?\n\n(.*)\n--[^\n]*--", data).groups()
            self.objects[name := json.loads(head)["name"]] = content
        exchange.reply(200, json.dumps(self._item(name)).encode())

    def _answer(self, exchange):
        url = urlsplit(exchange.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        name = unquote(url.path.partition("/o/")[2])
        if url.path.startswith("/upload/"):
            return self._upload(exchange, query)
        if not name:
            items = [self._item(key) for key in sorted(self.objects) if key.startswith(query.get("prefix", ""))]
            return exchange.reply(200, json.dumps({"kind": "storage#objects", "items": items}).encode())
        if name not in self.objects:
            return exchange.reply(404, b'{"error": {"code": 404, "message": "No such object"}}')
        if exchange.command == "DELETE":
            del self.objects[name]
            return exchange.reply(204)
        if query.get("alt") == "media":
            self.readers.add(exchange.headers["User-Agent"])
            return exchange.reply_file(self.objects[name])
        exchange.reply(200, json.dumps(self._item(name)).encode())

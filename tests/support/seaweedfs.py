"""A real SeaweedFS, which checks signatures as S3 does. It listens on loopback alone, and reports to nobody."""

import contextlib
import json
import socket
import subprocess
import time
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.mirror import SEAWEEDFS

ACCESS_KEY, SECRET_KEY = "weedaccess7Qx2", "weedsecret/9fK+3mZt81"
OTHER_KEYS = ("weedaccess5Lp8", "weedsecret/2cV+7nRw64")
_SERVICES = ("master", "volume", "filer", "s3")


class SeaweedFS:
    """Writes wait during its first 20 seconds, so tests should share one.

    Only inside a network namespace of the test's own may `address` be another than loopback's.
    """

    def __init__(self, folder, address="127.0.0.1"):
        folder.mkdir()
        keys = [{"accessKey": access, "secretKey": secret} for access, secret in ((ACCESS_KEY, SECRET_KEY), OTHER_KEYS)]
        identities = [
            {"name": "team", "credentials": keys, "actions": ["Admin"]},
            {"name": "anonymous", "actions": ["Read:data", "List:data"]},
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        names = [f"{service}.port{suffix}" for service in _SERVICES for suffix in ("", ".grpc")]
        ports = dict(zip(names, _free_ports(len(names)), strict=True))
        # No option moves these.
        self._sockets = [Path(f"/tmp/seaweedfs-{name}-grpc-{ports[f'{name}.port.grpc']}.sock") for name in _SERVICES]
        self.endpoint = f"http://{address}:{ports['s3.port']}"
        options = ports | {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3.ip.bind": address,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 50,
            "volume.minFreeSpace": "10MiB",
            "dir": ".",
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
        }
        command = [SEAWEEDFS / "bin/weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        self._log = folder / "log"
        variables = {"HOME": str(folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # one volume for a new bucket
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log)
        self.s3 = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1").client(
            "s3", endpoint_url=self.endpoint, config=Config(retries={"total_max_attempts": 1}, proxies={})
        )

    def wait(self):
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(BotoCoreError, ClientError):
                self.s3.list_buckets()
                return
            assert self.process.poll() is None and time.monotonic() < deadline, self._log.read_text()[-3000:]
            time.sleep(0.1)

    def close(self):
        self.process.kill()
        self.process.wait()
        for path in self._sockets:
            path.unlink(missing_ok=True)

    def add(self, bucket, objects=()):
        with contextlib.suppress(self.s3.exceptions.BucketAlreadyOwnedByYou, self.s3.exceptions.BucketAlreadyExists):
            self.s3.create_bucket(Bucket=bucket)
        for key, text in dict(objects).items():
            self.s3.put_object(Bucket=bucket, Key=key, Body=text.encode())

    def objects(self, bucket):
        keys = [item["Key"] for item in self.s3.list_objects_v2(Bucket=bucket).get("Contents", ())]
        return {key: self.s3.get_object(Bucket=bucket, Key=key)["Body"].read().decode() for key in keys}


@contextlib.contextmanager
def seaweedfs(folder, address="127.0.0.1"):
    with contextlib.closing(SeaweedFS(folder, address)) as server:
        server.wait()
        yield server


def _free_ports(count):
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]

"""Checks, makes and fills the buckets of a spec's `stores` from this machine, with rclone."""

import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from muster.schemas.diagnostics import MusterError, failure, listed
from muster.schemas.spec import BucketMount, ObjectStore
from muster.stacks import rclone

_NOT_FOUND = 3  # rclone's exit status
_QUICKLY = ("--retries=1", "--low-level-retries=1", "--contimeout=5s", "--timeout=15s")
_DENIAL = re.compile(r"(?i)status ?code: 40[013]\b")


def rclone_settings(service: ObjectStore, secrets: Mapping[str, str]) -> dict[str, str]:
    """Returns the settings of rclone's remote for a store, with the keys' values."""
    provider = "Other" if service.endpoint else "AWS"
    if (urlsplit(service.endpoint or "").hostname or "").endswith(".r2.cloudflarestorage.com"):
        provider = "Cloudflare"
    settings = {
        "type": "s3",
        "provider": provider,
        "endpoint": service.endpoint,
        "region": service.region or ("auto" if provider == "Cloudflare" else None),
        "env_auth": "false",
        "no_check_bucket": "true",
        "access_key_id": service.access_key and secrets[service.access_key],
        "secret_access_key": service.secret_key and secrets[service.secret_key],
    }
    return {name: value for name, value in settings.items() if value}


class Bucket:
    """One bucket of a store that is reached with keys."""

    def __init__(self, mount: BucketMount, secrets: Mapping[str, str]) -> None:
        assert mount.service
        self._mount, self._service, self._secrets = mount, mount.service, secrets
        self._address = f"{mount.store}://{mount.name} at {mount.service.endpoint or 'S3'}"

    def exists(self) -> bool | None:
        """Raises if the store refuses the keys. Returns None if it gives no answer, as one that only nodes reach."""
        # A folder that holds nothing costs one request, however large the bucket is.
        listing = self._run("lsf", *_QUICKLY, f"bucket:{self._mount.path}/.muster-absent/")
        if listing.returncode in (0, _NOT_FOUND):
            return listing.returncode == 0
        if not _DENIAL.search(listing.stderr):
            return None
        keys = listed(self._service.secrets)
        fix = f"Check {keys}, their rights, and the store's region." if keys else "Give the store keys."
        raise self._failure("Cannot read the bucket", listing, fix)

    def check(self) -> None:
        """Raises if the store shows that the nodes could not use it."""
        if self.exists() is False and not self._mount.managed:
            fix = f"Check its name, or mount {{name: {self._mount.name}, store: {self._mount.store}}} to make it."
            raise failure("No such bucket", f"{self._address} does not exist.", fix)

    def create(self) -> None:
        made = self._run("mkdir", f"bucket:{self._mount.name}", no_check_bucket="false")
        if made.returncode:
            raise self._failure("Cannot make the bucket", made, "Make it yourself, or use keys that may.")

    def upload(self, files: Mapping[str, str], scratch: Path) -> None:
        """Uploads local files, given by their keys in the bucket. `scratch` is an empty folder."""
        for key, source in files.items():
            (scratch / key).parent.mkdir(parents=True, exist_ok=True)
            (scratch / key).symlink_to(Path(source).absolute())
        options = ("--copy-links", "--no-check-dest", "--transfers=8", "--retries=1", "--contimeout=10s")
        copied = self._run("copy", *options, "--low-level-retries=5", str(scratch), f"bucket:{self._mount.name}")
        if copied.returncode:
            fix = "A local `source` needs keys that may write, and an endpoint that this machine reaches."
            raise self._failure("Cannot upload to the bucket", copied, fix)

    def _run(self, *arguments: str, **overrides: str) -> subprocess.CompletedProcess[str]:
        settings = rclone_settings(self._service, self._secrets) | overrides
        variables = {name: value for name, value in os.environ.items() if not name.startswith("RCLONE_")}
        variables |= {f"RCLONE_CONFIG_BUCKET_{name.upper()}": value for name, value in settings.items()}
        return subprocess.run(
            [rclone.program(), f"--config={os.devnull}", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=variables,
            check=False,
        )

    def _failure(self, summary: str, done: subprocess.CompletedProcess[str], fix: str) -> MusterError:
        said = done.stderr.strip().rpartition("\n")[2]
        said = said.rpartition("api error ")[2].rpartition("last error was: ")[2]
        for name in self._service.secrets:
            said = said.replace(self._secrets[name], "***")
        return failure(summary, f"{self._address}: {said or f'rclone exited {done.returncode}'}", fix)

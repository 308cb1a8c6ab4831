"""The tar stream holds what was planned, or is refused."""

import io
import random
import tarfile

import pytest

from muster.engine.files.archive import Archive
from muster.engine.files.file_tree import Entry, hash_of, stamp_of
from muster.schemas.diagnostics import MusterError

pytestmark = pytest.mark.unit
SIZES = [0, 1, 511, 512, (4 << 20) - 1, 4 << 20, 513, (5 << 20) + 1]


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{'long' * 30}{number}" for number in range(len(SIZES))]
    for path, size in zip(paths, SIZES, strict=True):
        path.write_bytes(random.Random(size).randbytes(size))
    return paths


def archive_of(files, counts=True):
    entries = {
        str(path): Entry(str(path), hash_of(str(path), path.stat()), counts, stamp_of(path.stat())) for path in files
    }
    return Archive(files[0].with_name("packed"), entries, (1, 2))


@pytest.mark.parametrize("counts", [True, False])
def test_each_reading_has_every_file_whole(files, counts):
    archive = archive_of(files, counts)
    for _ in range(2):
        stream = b"".join(archive)
        with tarfile.open(fileobj=io.BytesIO(stream)) as tar:
            found = {f"/{member.name}": tar.extractfile(member).read() for member in tar}
        assert (found, len(stream)) == ({str(path): path.read_bytes() for path in files}, archive.size)


@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_bytes(b"other")])
def test_a_large_file_that_changes_after_the_packing_is_refused(files, spoil):
    archive = archive_of(files)
    spoil(files[-1])
    with pytest.raises(MusterError, match="The plan is stale"):
        list(archive)

"""What rclone's cache says of each file, in the states that it passes through."""

import os

import pytest

pytestmark = pytest.mark.unit


def test_a_record_that_is_being_written_is_pending_and_one_that_a_crash_emptied_is_not(call, tmp_path):
    (records := tmp_path / "cache/0/vfsMeta/bucket/made").mkdir(parents=True)
    dirty, clean = '{\n\t"Dirty": true\n}', '{\n\t"Dirty": false\n}'
    for name, text in {"dirty": dirty, "old-dirty": dirty, "clean": clean, "closing": "", "old-empty": ""}.items():
        (records / name).write_text(text)
        if name.startswith("old"):
            os.utime(records / name, (0, 0))
    pending = "s3://made/closing, s3://made/dirty, s3://made/old-dirty"
    assert call("await_uploads", "0") == (1, f"Not uploaded after 0 seconds: {pending}")

"""Every trial has a quick form, for CI, and a long one, for `make torture`."""

import os


def sized(quick, long):
    return long if os.environ.get("TORTURE") == "long" else quick

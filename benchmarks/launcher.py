"""Runs a command, and writes its seconds and peak kilobytes to a file.

A child's peak memory starts from its parent's size, so the parent has to be as small as this.
"""

import os
import sys
import time

if __name__ == "__main__":
    report, *words = sys.argv[1:]
    began = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(words[0], words, os.environ, setsigdef=[13]), 0)  # 13 is SIGPIPE
    os.write(os.open(report, os.O_WRONLY), f"{time.perf_counter() - began} {usage.ru_maxrss}".encode())
    sys.exit(status != 0)

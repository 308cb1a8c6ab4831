"""From an edit to its run's output, with the state in a bucket that is far away."""

import contextlib
import statistics
import time

from werkzeug import Response

from benchmarks.editing import Job
from benchmarks.measuring import compare, goal, new_lab
from benchmarks.nodes import APPLY
from tests.support.aws.emulator import Emulator as Aws
from tests.support.gcp.emulator import Emulator as Gcp

ROUND_TRIP = 0.05
BUCKET = "team-state"


class DistantFront:
    """Stands before an emulator, delays each request by a round trip, and notes when it began and ended."""

    def __init__(self, server):
        self._emulator, server.app = server.app, self
        self.round_trip, self._requests = 0.0, []

    def __call__(self, environ, start_response):
        came = time.monotonic()
        time.sleep(self.round_trip / 2)
        reply = Response.from_app(self._emulator, environ, buffered=True)
        time.sleep(self.round_trip / 2)
        self._requests.append((time.monotonic(), came))
        return reply(environ, start_response)

    def take_counts(self):
        """Returns the number of requests, and of those in the longest chain where each came after the last's answer."""
        requests, self._requests = self._requests, []
        in_a_row, last_answer = 0, 0
        for answered, came in sorted(requests):
            if came >= last_answer:
                in_a_row, last_answer = in_a_row + 1, answered
        return len(requests), in_a_row


def edit_with_state_in(scheme, emulator):
    with new_lab() as lab, contextlib.closing(emulator(lab.root)) as cloud:
        if scheme == "s3":
            cloud.client("s3").create_bucket(Bucket=BUCKET)
        else:
            cloud.add_bucket(BUCKET)
            cloud.page_size = 1000  # as the service has it
        lab.env |= cloud.environment(lab.env["PATH"])
        lab.env |= {"MUSTER_STATE": f"{scheme}://{BUCKET}", "MUSTER_PASSPHRASE": "correct horse"}
        lab.run("state", "init")
        job, front, counts = Job(lab, 1, files=100), DistantFront(cloud._server), []

        def edit_at(round_trip):
            job.edit()
            front.round_trip = round_trip
            front.take_counts()

        def check(output):
            counts.append(front.take_counts())
            return job.was_shown(output)

        far = job.side(f"{ROUND_TRIP * 1000:g} ms away", APPLY, before=lambda: edit_at(ROUND_TRIP), check=check)
        near = job.side("on loopback", APPLY, before=lambda: edit_at(0))
        compare(f"Edit one file of 100 on one node, with the state in {scheme}://", [far, near], rounds=5)
    requests, in_a_row = map(statistics.median, zip(*counts[1:], strict=True))
    goal(f"requests in a row, of {requests:g}", in_a_row, at_most=6)


def main():
    edit_with_state_in("s3", Aws)
    edit_with_state_in("gs", Gcp)

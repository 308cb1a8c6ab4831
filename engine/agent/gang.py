"""How the nodes stop a gang that has lost a rank, with no client attached.

Ranks form a tree. Each writes a `report` on itself and its children, which its parent waits for, and is given its
parent's `verdict` in turn. Both are "succeeded" or "failed", and lie in the step's folder. So does `gang`, from which
another agent takes the watch over, `met.PEER`, once that peer has been seen to run the step, and `report.CHILD`.

Ending a healthy job is the worst mistake. So a peer counts as lost only if it says so, or if it was met and has then
been silent for the gang's timeout.
"""

from __future__ import annotations

import contextlib
import functools
import time
from dataclasses import dataclass
from typing import Callable

from . import context, duties, peers, steps
from .files import load, publish
from .messages import Refused, at_rest, decode, encode, message, remote

SUCCEEDED, FAILED = "succeeded", "failed"
_OPEN, _ABSENT = "open", "absent"
_AFTER_A_DROP = 2  # seconds in which a parent whose link broke is expected to ask again

_watches: dict[str, _Watch] = {}


@message
@dataclass(frozen=True)
class Place:
    """A rank's place in the tree."""

    parent: str | None
    children: list[str]
    timeout: int


@remote
def watch(step: str, place: Place) -> None:
    """Watches over a step that has been launched, until the gang's verdict."""
    with contextlib.suppress(OSError):  # on a full disk, this agent watches all the same
        publish(steps.folder(step) / "gang", encode(place))
    _start(step, place)


def resume() -> None:
    """Takes over the watch of an agent that was killed or replaced. It does no harm if that one goes on too."""
    step = steps.last("run")
    if step and (stored := load(steps.folder(step) / "gang")) and steps.began_in_this_boot(step):
        _start(step, decode(stored.encode()))


@remote
@at_rest
def verdict(step: str) -> str:
    return _word(step, "verdict")


@remote
def give_verdict(step: str, word: str) -> None:
    if not verdict(step):
        _write(step, "verdict", word)


@remote
def await_report(step: str, seconds: float, known: str) -> str:
    """Answers the parent, once there is more to say than is `known`. A verdict stands in for a report."""
    asked = time.monotonic()
    try:
        for _ in context.polling(seconds, first=1, longest=1):
            context.require_caller()
            if watching := _watches.get(step):
                watching.hear_parent(asked, asked + seconds)
            if (answer := _answer(step, "report")) != known:
                break
        return answer
    finally:
        if watching := _watches.get(step):
            watching.hear_parent(asked, time.monotonic(), has_dropped=context.current().is_abandoned)


@remote
def await_verdict(step: str, seconds: float, known: str) -> str:
    """Answers a child that has not heard from this node."""
    for _ in context.polling(seconds, first=1, longest=1):
        context.require_caller()
        if (answer := _answer(step, "verdict")) != known:
            break
    return answer


def _answer(step: str, name: str) -> str:
    if word := _word(step, name) or verdict(step):
        return word
    if step in _watches:
        return _OPEN
    if (status := steps.status(step)).kind == "absent":
        return _ABSENT
    # One that has begun in this boot is about to be watched. After a reboot nobody speaks for its children.
    return _OPEN if (status.ok or status.kind == "running") and steps.began_in_this_boot(step) else FAILED


def _word(step: str, name: str) -> str:
    watching = _watches.get(step)
    return (watching.words.get(name, "") if watching else "") or load(steps.folder(step) / name).strip()


def _write(step: str, name: str, word: str) -> None:
    if watching := _watches.get(step):
        watching.words[name] = word
    with contextlib.suppress(OSError):
        steps.publish_word(step, name, word)
    context.announce_change()


def _start(step: str, place: Place) -> None:
    if not verdict(step):
        duties.persist(f"gang {step}", _watches.setdefault(step, _Watch(step, place)).run)
        context.announce_change()
    elif verdict(step) == FAILED and steps.status(step).kind == "running":  # its agent was killed in between
        duties.persist(f"gang {step}", lambda: steps.stop(step, "stopped"))


class _Watch:
    def __init__(self, step: str, place: Place) -> None:
        self._step, self._place = step, place
        self._wait = min(context.LONGEST_WAIT, max(place.timeout, 1))
        self.words: dict[str, str] = {}  # by file
        self._heard: dict[str, float] = {}  # when each peer was last known to be there
        self._parent_due = time.monotonic() + self._wait

    def hear_parent(self, asked: float, until: float, *, has_dropped: bool = False) -> None:
        """Notes a question that the parent asked, and that stays open until then.

        A parent that is only slow gets time, since the logins of all its children would slow it further.
        """
        self._parent_due = until + (min(_AFTER_A_DROP, self._wait) if has_dropped else self._wait)
        if self._place.parent:
            self._meet(self._place.parent, asked)

    def run(self) -> None:
        step, place = self._step, self._place
        for child in place.children:
            duties.persist(f"gang {step} {child}", functools.partial(self._attend, child))
        if place.parent:
            duties.persist(f"gang {step} parent", functools.partial(self._miss, place.parent))
        for _ in context.polling(first=1, longest=1):
            if not steps.folder(step).exists():
                break
            if not (verdict(step) or _word(step, "report")) and (outcome := self._outcome()):
                _write(step, "report", outcome)
            if (report := _word(step, "report")) == FAILED or (report and not place.parent):
                give_verdict(step, report)
            if verdict(step):
                break
        for child in place.children:
            duties.persist(f"verdict {step} {child}", functools.partial(self._pass_verdict, child))
        if verdict(step) == FAILED:
            with contextlib.suppress(Refused, FileNotFoundError):
                steps.stop(step, "stopped")
        if (steps.folder(step) / "verdict").exists():  # or else it is known only here
            _watches.pop(step, None)

    def _outcome(self) -> str | None:
        """Returns the report on this rank and those below it, or None while that is open."""
        status = steps.status(self._step)
        reports = [self.words.get(f"report.{child}") for child in self._place.children]
        if FAILED in reports or not (status.ok or status.kind == "running"):
            return FAILED
        return SUCCEEDED if status.ok and all(reports) else None

    def _is_open(self) -> bool:
        return not verdict(self._step) and steps.folder(self._step).exists()

    def _attend(self, child: str) -> None:
        """Waits for a child's report."""
        step, seconds, name = self._step, self._wait, f"report.{child}"
        stored = _word(step, name)
        word = stored or self._await_word(child, lambda known: peers.call(child, await_report, step, seconds, known))
        if not word:
            return
        if not stored:
            with contextlib.suppress(OSError):  # a child that has finished may be gone when the next agent asks
                publish(steps.folder(step) / name, word)
        self.words[name] = word
        if word == FAILED or all(f"report.{each}" in self.words for each in self._place.children):
            context.announce_change()

    def _pass_verdict(self, child: str) -> None:
        if word := verdict(self._step):
            with contextlib.suppress(peers.NoAnswer):  # it then asks for itself
                peers.call(child, give_verdict, self._step, word)

    def _miss(self, parent: str) -> None:
        """Asks the parent for the verdict, but only while that is not asking for the report."""

        def ask(known: str) -> str:
            while self._is_open() and (left := self._parent_due + self._rest() - time.monotonic()) > 0:
                context.sleep(min(left, 1))
            return peers.call(parent, await_verdict, self._step, self._wait, known) if self._is_open() else known

        if word := self._await_word(parent, ask):
            give_verdict(self._step, word)

    def _rest(self) -> int:
        """Returns how much longer the parent may be silent. With nothing left to stop here, the verdict can wait."""
        return self._place.timeout if self.words.get("report") == SUCCEEDED else 0

    def _await_word(self, peer: str, ask: Callable[[str], str]) -> str | None:
        """Asks until the peer has a word or is lost. Returns None if the verdict comes first."""
        failures, silent_since, answer = 0, None, _ABSENT
        while self._is_open():
            try:
                answer = ask(answer)
            except peers.NoAnswer as problem:
                now = time.monotonic()
                if not problem.is_silence or silent_since is None or self._heard.get(peer, 0) > silent_since:
                    silent_since = now if problem.is_silence else None
                if silent_since and now - silent_since >= self._place.timeout and self._is_missed(peer, answer):
                    why = f"{peer} has not answered for {self._place.timeout} seconds, so the job is stopped."
                    steps.note_in_log(self._step, why)
                    return FAILED
                failures += 1
                context.sleep(min(0.1 * failures, 4))
                continue
            if answer in (SUCCEEDED, FAILED):
                return answer
            if answer == _OPEN:
                self._meet(peer, time.monotonic())
            failures, silent_since = 0, None
        return None

    def _meet(self, peer: str, moment: float) -> None:
        if peer not in self._heard:
            with contextlib.suppress(OSError):
                (steps.folder(self._step) / f"met.{peer}").touch()
        self._heard[peer] = moment

    def _is_missed(self, peer: str, last_answer: str) -> bool:
        """Whether the peer's silence means that it is lost."""
        if last_answer == _ABSENT and _word(self._step, "report") == SUCCEEDED:
            return False  # a parent that has its report asks no more, and a firewall may pass logins only one way
        return peer in self._heard or (steps.folder(self._step) / f"met.{peer}").exists()

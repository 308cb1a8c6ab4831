"""A connection to one node's agent, and the calls on it: to that node, or through it to others."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from muster.engine.agent import installation
from muster.engine.agent.caller import Caller
from muster.engine.agent.messages import Refused, Request, decode, encode
from muster.engine.agent.pieces import PIECE, Range
from muster.engine.agent.wire import Envelope, Failure, Kind, frame
from muster.engine.nodes import tasks
from muster.engine.nodes.sources import Source
from muster.schemas.diagnostics import MusterError, failure
from muster.stacks.transport.link import ConnectionFailed, Link, dropped

OnOutput = Callable[[int, bytes], object]
"""Takes a file descriptor, and what the function sent to it."""


class NotRelayed(ConnectionFailed):
    """A relay cannot log in to the next node. The summary is its reason."""


class Connection:
    def __init__(self, link: Link, folder: str) -> None:
        self.link, self._folder = link, folder
        self._sent_ahead: set[str] = set()
        self._is_closed = False
        self._attach()

    @property
    def is_closed(self) -> bool:
        return self._is_closed or self.caller.link.is_closed

    @property
    def lacks_agent(self) -> bool:
        """Whether the first call has failed because this version of the agent is not on the node."""
        return not self.caller.link.has_framed and installation.MISSING in self.caller.link.noise

    def close(self) -> None:
        self._is_closed = True
        self.link.close()
        self.caller.link.close()

    def install_agent(self, silence: int) -> None:
        """Sends the agent, and an interpreter if the node has none. Raises Refused if the node cannot take them."""
        try:
            try:
                installation.install(self.link.start, self._folder, silence)
            except installation.NoPython as lack:
                from muster.stacks.node_python import archive_for

                installation.install(self.link.start, self._folder, silence, archive_for(str(lack)))
        except EOFError:
            raise dropped() from None
        self._attach()

    def send_ahead(self, source: Source) -> None:
        """Sends a small source before the call that reads it, which saves asking for it."""
        if 0 < source.size <= PIECE and source.id not in self._sent_ahead:
            self._sent_ahead.add(source.id)
            (key,) = Range(source.id, 0, source.size).keys()
            self.caller.link.send(Kind.PIECE, 0, b"%s\n%s" % (key.encode(), source.read(0, source.size)))

    def why_dropped(self) -> ConnectionFailed:
        if not self.caller.link.has_framed and (said := self._stream.complaint(self.caller.link.noise)):
            advice = f"Check the user's shell, and that the node has bash. It said: {os.fsdecode(said).strip()[-300:]}"
            return ConnectionFailed("The login did not start muster's agent", advice)
        return dropped()

    def _attach(self) -> None:
        self._sent_ahead.clear()
        self._stream = self.link.start(installation.attach_command(self._folder))
        self.caller = Caller(self._stream)


class Exchange:
    """One call: requests that the node carries out in turn, up to the first that fails."""

    def __init__(
        self, connection: Connection, envelope: Envelope, requests: Sequence[Request], sources: Mapping[str, Source]
    ) -> None:
        self._connection, self._caller, self._sources = connection, connection.caller, sources
        self._window, self._consumed = envelope.window, 0
        self._frames: tasks.Mailbox[tuple[int, bytes]] = tasks.Mailbox()
        self._number = self._caller.reserve()
        self._caller.open(self._number, envelope, encode(list(requests)), self._on_frame)

    def result(self, on_output: OnOutput | None = None) -> Any:
        """Waits for the next request's result. Raises Refused, ConnectionFailed, or the error of a source."""
        while True:
            kind, payload = self._frames.get()
            if kind == Kind.FAILED:
                raise self._error_of(decode(payload))
            if kind != Kind.OUTPUT:
                return decode(payload)
            if on_output:
                on_output(payload[0], payload[1:])
            self._consumed += len(payload) - 1
            if self._consumed >= self._window // 2:
                self._caller.link.send(Kind.CREDIT, self._number, b"%d" % self._consumed)
                self._consumed = 0

    def cancel(self) -> None:
        """Ends the call, if it is still open. Whoever waits for it sees a drop."""
        self._caller.cancel(self._number)
        self._frames.put((Kind.FAILED, encode(Failure("dropped"))))

    def _on_frame(self, kind: int, payload: bytes) -> None:
        if kind == Kind.WANT:
            self._caller.link.send_later(lambda: self._piece(payload))
        else:
            self._frames.put((kind, payload))

    def _piece(self, key: bytes) -> bytes:
        wanted = Range.of_key(key.decode())
        with contextlib.suppress(KeyError, MusterError):  # `_error_of` reads it again, for each call that wants it
            data = self._sources[wanted.source].read(wanted.start, wanted.size)
            return frame(Kind.PIECE, self._number, key, b"\n", data)
        return frame(Kind.NO_PIECE, self._number, key)

    def _error_of(self, problem: Failure) -> Exception:
        if problem.kind == "refused":
            return Refused(problem.text)
        if problem.kind == "dropped":
            return self._connection.why_dropped()
        if problem.kind != "no_piece":
            return NotRelayed(problem.text, "")
        wanted = Range.of_key(problem.text)
        self._sources[wanted.source].read(wanted.start, wanted.size)
        return failure("Cannot read a file to send", "It could not be read a moment ago.", "Apply again.")

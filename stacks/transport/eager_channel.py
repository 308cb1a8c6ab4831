"""A connection's first session, whose command and first input leave together with the request to open it.

Waiting for the server's answers would cost two round trips. OpenSSH needs neither: it numbers its first channel 0,
and takes messages in order. Paramiko has no public way to do this, so only this module uses its internals.
"""

from typing import Any

import paramiko
from paramiko.common import cMSG_CHANNEL_OPEN, cMSG_CHANNEL_REQUEST

_ADVANCE = 1 << 15  # bytes of input that go before the server has granted any


class EagerChannel(paramiko.Channel):
    """If the server refuses it, or numbers it otherwise, it is closed, and `was_opened` stays unset."""

    def __init__(self, transport: Any) -> None:
        self.was_opened, self._owed = False, _ADVANCE
        with transport.lock:
            super().__init__(transport._next_channel())
            transport._channels.put(self.chanid, self)
            transport.channel_events[self.chanid] = self  # in place of the event that the answer sets
            transport.channels_seen[self.chanid] = True
        inner: Any = self
        inner._set_transport(transport)
        inner._set_window(transport.default_window_size, transport.default_max_packet_size)
        inner.remote_chanid, inner.out_window_size, inner.out_max_packet_size = 0, _ADVANCE, _ADVANCE
        inner.active = True
        opening = paramiko.Message()
        opening.add_byte(cMSG_CHANNEL_OPEN)
        opening.add_string("session")
        for number in (self.chanid, inner.in_window_size, inner.in_max_packet_size):
            opening.add_int(number)
        transport._send_user_message(opening)

    def set(self) -> None:
        """Takes the news that the server has answered."""
        if not self.was_opened:
            inner: Any = self
            with self.lock:
                inner._set_closed()

    def _set_remote_channel(self, chanid: int, window_size: int, max_packet_size: int) -> None:
        self.was_opened = chanid == self.remote_chanid
        self._grant(window_size)

    def _window_adjust(self, message: paramiko.Message) -> None:
        self._grant(message.get_int())

    def _grant(self, size: int) -> None:
        with self.lock:
            repaid = min(size, self._owed)
            self._owed -= repaid
            self.out_window_size += size - repaid
            self.out_buffer_cv.notify_all()


def request_command(channel: paramiko.Channel, command: str) -> None:
    """As `exec_command`, without waiting for the answer. A command that is refused closes the channel."""
    request = paramiko.Message()
    request.add_byte(cMSG_CHANNEL_REQUEST)
    request.add_int(channel.remote_chanid)
    request.add_string("exec")
    request.add_boolean(True)
    request.add_string(command)
    transport: Any = channel.get_transport()
    transport._send_user_message(request)

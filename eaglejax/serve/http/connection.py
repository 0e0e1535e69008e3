"""One HTTP connection: uvicorn's protocol, with limits on a client that stalls or floods."""

import fcntl
import logging
import struct
import termios
import time
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from eaglejax.serve.options import MAX_HEADER_BYTES, ServerOptions

# Its warnings are about clients' mistakes, and anyone could fill the log with them.
log = logging.getLogger(__name__)
log.setLevel(logging.ERROR)


class Connection(HttpToolsProtocol):
    """Bounds the headers' size and time, which uvicorn does not, and the wait for a reader."""

    def connection_made(self, transport: Any) -> None:  # type: ignore[override]
        self.logger = log
        super().connection_made(transport)
        self._descriptor = transport.get_extra_info("socket").fileno()
        self._idle_since = self._stalled_since = time.monotonic()
        self._last_unsent = 0
        self._header_bytes = 0  # a chunked body's trailers count too
        self._is_pipelining = False

    @property
    def is_busy(self) -> bool:
        """Whether a request has arrived whole, and its reply has yet to reach the client."""
        return (self._is_replying and not self.cycle.more_body) or self._unsent() > 0

    def drop_if_stalled(self, options: ServerOptions) -> None:
        """Close the connection if the client has stopped reading or sending. Call it regularly."""
        now, unsent = time.monotonic(), self._unsent()
        if unsent != self._last_unsent or not unsent:
            self._last_unsent, self._stalled_since = unsent, now
        if unsent or self._is_replying:
            self._idle_since = now
        stopped_reading = now - self._stalled_since > options.write_seconds
        if stopped_reading or now - self._idle_since > options.read_seconds:
            self.transport.abort()

    def data_received(self, data: bytes | memoryview) -> None:
        if self._is_pipelining:
            return
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        if self._is_replying:
            # uvicorn would queue such requests without limit, and miss the first one's disconnect.
            # HTTP lets a server close instead, and the client then sends the rest again.
            self._is_pipelining, self.cycle.keep_alive = True, False
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if not self._is_pipelining:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._is_pipelining:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        super().on_response_complete()

    @property
    def _is_replying(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _unsent(self) -> int:
        """Count the bytes that the client has yet to take, those in the kernel included."""
        try:
            (queued,) = struct.unpack("i", fcntl.ioctl(self._descriptor, termios.TIOCOUTQ, b"0000"))
        except OSError:  # only Linux tells
            queued = 0
        return queued + self.transport.get_write_buffer_size()

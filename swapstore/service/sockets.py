"""Unix sockets for one user: listening, connecting, and whole messages."""

import contextlib
import errno
import os
import socket
import stat
import struct
import weakref
from collections.abc import Iterator
from pathlib import Path

from swapstore import paths
from swapstore.errors import ConfigError
from swapstore.service.messages import LENGTH
from swapstore.store.sources import MAX_FILES

_MAX_ADDRESS = 107
_CREDENTIALS = struct.Struct("iII")
_CHUNK = 1 << 16


class ProtocolError(Exception):
    """The peer sent what no swapstore would."""


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.files: list[int] = []  # descriptors that came with messages
        self._received = bytearray()
        # Not before, since a thread that still waits on it could be left with a reused number.
        weakref.finalize(self, connection.close).atexit = False

    def peer(self) -> tuple[int, int]:
        """Its process id and its user id."""
        answer = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, _ = _CREDENTIALS.unpack(answer)
        return pid, uid

    def receive(self, limit: int, with_file: bool = False) -> bytes:
        """Raises EOFError if the peer has gone."""
        self._fill(LENGTH.size, with_file)
        (length,) = LENGTH.unpack_from(self._received)
        if length > limit:
            raise ProtocolError(f"a message of {length:,} bytes, over the limit of {limit:,}")
        self._fill(end := LENGTH.size + length, with_file)
        body = bytes(self._received[LENGTH.size : end])
        del self._received[:end]
        return body

    def close_files(self) -> None:
        while self.files:
            os.close(self.files.pop())

    def hang_up(self) -> None:
        """Wakes whichever thread is waiting on it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _fill(self, count: int, with_file: bool) -> None:
        while len(self._received) < count:
            if with_file:
                data, files, _, _ = socket.recv_fds(self.socket, _CHUNK, MAX_FILES)
                for fd in files:
                    os.set_inheritable(fd, False)
                self.files += files
                if len(self.files) > MAX_FILES:
                    raise ProtocolError("more descriptors than any message needs")
            else:
                data = self.socket.recv(_CHUNK)
            if not data:
                raise EOFError("the connection was closed")
            self._received += data


def resolve(path: object) -> Path:
    return Path(os.path.normpath(paths.absolute(path, "socket")))


def dial(path: Path, timeout: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        with _address_of(path) as address:
            connection.connect(address)
    except BaseException:
        connection.close()
        raise
    return connection


@contextlib.contextmanager
def listening(path: Path) -> Iterator[socket.socket]:
    """Replaces a stale socket, and nothing else. The socket is removed afterwards."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Or two servers could each find the socket stale, and one remove the other's.
            with paths.locked(path.parent), _address_of(path) as address:
                _remove_stale(path)
                os.fchmod(listener.fileno(), 0o600)  # which the file then has from its birth
                listener.bind(address)
                listener.listen(socket.SOMAXCONN)
                ours = path.lstat()
        except OSError as error:
            raise ConfigError(f"Cannot listen on {str(path)!r}: {error}.") from error
        try:
            yield listener
        finally:
            with contextlib.suppress(OSError):
                if os.path.samestat(path.lstat(), ours):
                    path.unlink()


def _remove_stale(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise ConfigError(f"Will not replace {str(path)!r}, which is not a socket.")
    try:
        dial(path, timeout=1).close()
    except OSError as error:
        if error.errno == errno.ECONNREFUSED:
            path.unlink()
            return
    raise ConfigError(
        f"Another server is listening on {str(path)!r}. Stop it, or use another path."
    )


@contextlib.contextmanager
def _address_of(path: Path) -> Iterator[str]:
    if len(os.fsencode(path)) <= _MAX_ADDRESS:
        yield str(path)
        return
    fd = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/{path.name}"
    finally:
        os.close(fd)

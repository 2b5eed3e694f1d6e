"""The daemon: it accepts connections, and gives each a thread."""

import contextlib
import ctypes
import mmap
import os
import secrets
import select
import socket
import threading
import time

import msgspec

from swapstore import errors
from swapstore.errors import StorageError, SwapError
from swapstore.log import logger
from swapstore.service import messages as m
from swapstore.service.session import Limits, Session
from swapstore.service.sockets import Channel, ProtocolError
from swapstore.sizes import KIB, MIB
from swapstore.store import BlockStore
from swapstore.store.arena import memory_file
from swapstore.store.packing import small_limit
from swapstore.threads import THREAD_ADVICE, start_thread

DEFAULT_MAX_CLIENTS = 64
# A client leases at most this part of the pool. Wherever that lies, another's still fits beside it.
SHARES = 3
_MAX_GREETINGS = 128  # connections that have not said who they are
_HELLO_SECONDS = 5
_STALLED_SECONDS = 3
# Address space that connections may not use up: a MemoryError in the store closes it for all.
_HEADROOM = 32 * MIB
# They end one connection, and not the daemon.
_CLIENT_FAULTS = (
    SwapError,
    ProtocolError,
    msgspec.DecodeError,
    ValueError,
    RecursionError,
    MemoryError,
)


class _Client:
    def __init__(self, session: Session, control: Channel, pid: int) -> None:
        self.session = session
        self.control = control
        self.pid = pid
        self.lanes: dict[Channel, threading.Thread] = {}
        self.leaving = False

    def drop(self, sparing: Channel | None = None) -> None:
        """The lane that is spared has yet to be told why."""
        self.leaving = True
        for lane in self.lanes.copy().keys() - {sparing}:
            lane.hang_up()
        with contextlib.suppress(OSError):
            self.control.socket.shutdown(socket.SHUT_WR)


class Server:
    def __init__(
        self,
        store: BlockStore,
        max_clients: int = DEFAULT_MAX_CLIENTS,
        client_limit: int | None = None,
        shares: int = SHARES,
    ) -> None:
        """By default a client may store as much as the drives' file systems hold."""
        self._store = store
        self._max_clients = max_clients
        drives = sum((s := os.statvfs(folder)).f_blocks * s.f_frsize for folder in store.folders)
        alignment = store.geometry.alignment
        leased = max(store.capacity // shares // alignment * alignment, alignment)
        self._limits = Limits(leased, client_limit or drives + store.budget)
        self._buffer_bytes = max(64 * KIB, min(4 * MIB, store.budget // 16 // MIB * MIB))
        self._lock = threading.Lock()
        self._clients: dict[str, _Client] = {}
        self._connections: dict[Channel, threading.Thread] = {}
        self._greetings = threading.Semaphore(_MAX_GREETINGS)
        self._stopping = False

    def run(self, listener: socket.socket) -> None:
        """Until `stop` is called. It closes the store."""
        try:
            while not self._stopping:
                with self._store.monitor:  # which frees what clients have let go of, or raises
                    pass
                if select.select([listener], [], [], m.BEAT_SECONDS)[0]:
                    self._accept(listener)
        finally:
            self._stopping = True
            self._store.close()  # first, or leases that are still in use could go to others
            for channel in list(self._connections):
                channel.hang_up()
            for thread in list(self._connections.values()):
                thread.join()

    def stop(self) -> None:
        """Safe in a signal handler."""
        self._stopping = True

    def _accept(self, listener: socket.socket) -> None:
        try:
            channel = Channel(listener.accept()[0])
        except (OSError, MemoryError) as error:
            logger.warning("Cannot accept a connection: %r", error)
            time.sleep(m.BEAT_SECONDS)
            return
        if not self._greetings.acquire(blocking=False):
            channel.socket.close()
            return
        try:
            mmap.mmap(-1, _HEADROOM, flags=mmap.MAP_PRIVATE, prot=0).close()
            with self._lock:
                thread = start_thread(self._serve, channel, name="swapstore-client")
                self._connections[channel] = thread
        except (StorageError, OSError, MemoryError):
            self._greetings.release()
            logger.warning("Refusing a connection, for want of a thread. %s", THREAD_ADVICE)
            with channel.socket, contextlib.suppress(OSError, MemoryError):
                channel.socket.settimeout(m.BEAT_SECONDS)
                channel.socket.recv(m.MAX_HELLO_BYTES)  # or sending it would fail, with no cause
                _tell_why(channel, f"it cannot start another thread. {THREAD_ADVICE[:-1]}")

    def _serve(self, channel: Channel) -> None:
        pid = 0
        try:
            try:
                pid, uid = channel.peer()
                channel.socket.settimeout(_HELLO_SECONDS)
                hello = m.hellos.decode(channel.receive(m.MAX_HELLO_BYTES))
            finally:
                self._greetings.release()
            if uid != os.geteuid():
                raise StorageError(f"it serves only user {os.geteuid()}, and this is user {uid}")
            if hello.version != m.VERSION:
                raise StorageError(
                    f"it speaks protocol {m.VERSION}, and this client {hello.version}. "
                    "Install the same swapstore for both"
                )
            if hello.session is None:
                self._serve_control(channel, pid)
            else:
                self._serve_lane(channel, hello.session)
        except (EOFError, OSError):
            pass
        except _CLIENT_FAULTS as error:
            cause = "it is out of memory" if isinstance(error, MemoryError) else str(error)
            if not self._stopping:
                logger.warning("Dropping a connection of process %d: %.300r", pid, cause)
            _tell_why(channel, cause)
        finally:
            channel.socket.close()
            with self._lock:
                del self._connections[channel]

    def _serve_control(self, channel: Channel, pid: int) -> None:
        name = secrets.token_hex(16)
        with self._lock:
            if len(self._clients) >= self._max_clients:
                raise StorageError(f"it has its limit of {self._max_clients} clients already")
            client = _Client(Session(self._store, self._limits), channel, pid)
            self._clients[name] = client
        logger.info("Process %d has connected.", pid)
        try:
            assert self._store.arena.fd is not None
            self._welcome(channel, name, self._store.arena.fd)
            self._exchange_beats(client)
        finally:
            with self._lock:
                client.leaving = True
                lanes = dict(client.lanes)
            try:
                for lane in lanes:
                    lane.hang_up()
                client.session.end()
                for thread in lanes.values():
                    thread.join()
                client.session.dismiss()
            finally:
                del self._clients[name]
            logger.info("Process %d has gone, and its memory and swap space are free.", pid)

    def _exchange_beats(self, client: _Client) -> None:
        """Until it hangs up. One that is dropped may still be writing to what it has leased."""
        control, heard, stalled = client.control.socket, time.monotonic(), False
        control.setblocking(False)
        waiting = select.poll()
        waiting.register(control, 0)  # which reports only a hang-up
        while not waiting.poll(1000 * m.BEAT_SECONDS):
            with contextlib.suppress(BlockingIOError, BrokenPipeError):
                control.send(b"\0")
            with contextlib.suppress(BlockingIOError):
                if not (beats := control.recv(KIB)):
                    return
                if any(beats):
                    client.drop()
                heard = time.monotonic()
            if client.leaving and not client.session.holds_leases:
                return
            silent = client.leaving or time.monotonic() - heard > _STALLED_SECONDS
            if silent or stalled:
                client.session.set_stalled(stalled := silent)

    def _serve_lane(self, channel: Channel, name: str) -> None:
        # Until the lane is open, a failure costs the client nothing but the lane.
        with open(memory_file(self._buffer_bytes), "r+b", buffering=0) as file:
            try:
                buffer = mmap.mmap(file.fileno(), 0)
            except OSError as error:
                raise StorageError(f"it cannot map another buffer: {error.strerror}") from error
            with self._lock:
                client = self._clients.get(name)
                if client is None or client.leaving or len(client.lanes) >= m.MAX_LANES:
                    raise StorageError("it has no such session, or that has too many lanes")
                self._welcome(channel, name, file.fileno())  # into an empty socket: no wait
                client.lanes[channel] = threading.current_thread()
        try:
            address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
            channel.socket.settimeout(None)
            while True:
                batch = m.batches.decode(channel.receive(m.MAX_BYTES, with_file=True))
                client.session.take_notes(batch)
                if batch.request is not None:
                    reply = self._answer(client, batch.request, address, channel.files)
                    channel.close_files()
                    channel.socket.sendall(m.framed(reply))
        finally:
            channel.close_files()
            client.drop(sparing=channel)  # it cannot go on without one of its batches

    def _answer(
        self, client: _Client, request: m.Request, buffer: int, fds: list[int]
    ) -> m.Done | m.Failure:
        monitor = self._store.monitor
        before = monitor.stall_seconds
        try:
            done = client.session.answer(request, buffer, self._buffer_bytes, fds)
            done.stalled = monitor.stall_seconds > before
            return done
        except SwapError as error:
            if self._store.is_closed:
                raise EOFError from None
            return m.Failure(errors.kind_of(error), str(error).encode(errors="replace").decode())

    def _welcome(self, channel: Channel, name: str, fd: int) -> None:
        store = self._store
        welcome = m.Welcome(
            session=name,
            geometry=store.geometry,
            budget=store.budget,
            pool_bytes=store.arena.size,
            capacity=self._limits.leased,
            small_limit=small_limit(store.geometry, store.capacity),
            buffer_bytes=self._buffer_bytes,
            folders=list(map(os.fsencode, store.folders)),
            io_method=store.io_method,
        )
        socket.send_fds(channel.socket, [m.framed(welcome)], [fd])


def _tell_why(channel: Channel, cause: str) -> None:
    with contextlib.suppress(OSError):
        channel.socket.send(m.framed(m.Failure("StorageError", cause[:1000])))


def notify_systemd(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with (
            contextlib.suppress(OSError),
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
        ):
            sender.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)

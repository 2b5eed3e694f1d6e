"""A client's connections to the daemon: its batches, its lanes and its heartbeat."""

import contextlib
import ctypes
import itertools
import mmap
import os
import queue
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from swapstore import errors
from swapstore.aio import await_input
from swapstore.errors import StorageError, SwapError
from swapstore.service import messages as m
from swapstore.service.sockets import Channel, ProtocolError, dial
from swapstore.store import signals
from swapstore.store.arena import Arena
from swapstore.store.monitor import stall_label, this_thread
from swapstore.threads import start_thread

_PATIENCE_SECONDS = 7  # of silence, after which the daemon is taken for dead
_MAX_NOTES = 4096  # in one batch
_QUICK_MS = 1  # a reply that takes longer is waiting for a drive or an update
_BROKEN = (OSError, EOFError, ProtocolError, msgspec.DecodeError)


class Lane:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        with open(channel.files.pop(), "r+b") as file:
            self._buffer = mmap.mmap(file.fileno(), 0)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._buffer))
        self.replies = select.poll()
        self.replies.register(channel.socket, select.POLLIN)


class Connection:
    def __init__(self, path: Path) -> None:
        self.closed_because: str | None = None
        self.stall_seconds = 0.0
        self.notes: deque[m.Note] = deque()  # finalizers may add to it anywhere
        self.leases: set[int] = set()  # held or asked for
        self._is_lost = False
        self._orphans: list[threading.Thread] = []
        self._path = path
        self._numbering = threading.Lock()
        self._numbers = itertools.count()
        self._busy: set[int] = set()  # threads
        self._lanes: list[Lane] = []
        self._idle: queue.SimpleQueue[Lane] = queue.SimpleQueue()  # which finalizers may use
        self._opened = itertools.count(1)
        self._control, self.welcome = self._greet(None)
        self.arena = Arena(self.welcome.pool_bytes, self._control.files.pop())
        # For notes alone, which must get through even when every other lane is waiting on them.
        self._mail = self._open_lane()
        self._mailing = threading.Lock()
        _start(self._keep)
        signals.install()

    def raise_if_closed(self) -> None:
        if self.closed_because:
            raise StorageError(f"This store cannot be used: {self.closed_because}.")

    def take_lane(self) -> Lane:
        """The daemon counts on a lane that holds a lease asking for nothing else."""
        self.raise_if_closed()
        with contextlib.suppress(queue.Empty):
            return self._idle.get_nowait()
        if next(self._opened) < m.MAX_LANES:
            try:
                with self._talking():
                    return self._open_lane()
            except StorageError:
                self.raise_if_closed()  # by another thread, which is why it was refused
                raise
        while True:
            with contextlib.suppress(queue.Empty):
                return self._idle.get(timeout=m.BEAT_SECONDS)
            self.raise_if_closed()

    def give_back(self, lane: Lane) -> None:
        self._idle.put(lane)

    @contextlib.contextmanager
    def lane(self) -> Iterator[Lane]:
        lane = self.take_lane()
        try:
            yield lane
        finally:
            self.give_back(lane)

    def ask(
        self, lane: Lane, request: m.Request, undo: m.Note | None = None, fds: Sequence[int] = ()
    ) -> m.Done:
        """If it is interrupted and a lease is granted all the same, `undo` is noted."""
        self._await_orphans()
        reply = interruption = None
        started = time.perf_counter()
        try:
            with self._talking():
                self._send(lane, request, fds)
                try:
                    if not lane.replies.poll(_QUICK_MS):
                        self._stall(lane)
                except BaseException as error:  # from a signal handler, with nothing half sent
                    interruption = error
                    self._orphans.append(_start(self._collect, lane, undo))
                else:
                    reply = m.replies.decode(lane.channel.receive(m.MAX_BYTES))
        except BaseException:  # from a handler that was deferred until the reply had come
            self._undo(reply, undo)
            raise
        if interruption:
            try:
                raise interruption
            finally:
                del interruption  # a cycle through this frame would keep the caller's blocks
        if isinstance(reply, m.Failure):
            self.raise_if_closed()
            raise errors.of_kind(reply.kind, reply.message)
        assert isinstance(reply, m.Done)
        if reply.stalled and not this_thread.is_background:
            self.stall_seconds += time.perf_counter() - started
        return reply

    def send_notes(self, lane: Lane | None = None) -> None:
        with self._talking(), contextlib.nullcontext() if lane else self._mailing:
            self._send(lane or self._mail, None)

    def forget_lease(self, number: int) -> None:
        """Safe in a finalizer."""
        self.leases.discard(number)
        if self._is_lost and not self.leases:
            self._leave()

    def close(self) -> None:
        self._hang_up_lanes()
        self._leave()

    def abandon(self, because: str) -> None:
        """For a forked child, whose copies of the sockets would keep a dead parent's session."""
        self.closed_because = because
        for channel in (self._control, *(lane.channel for lane in self._lanes)):
            channel.socket.close()

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        self.raise_if_closed()
        if (thread := threading.get_ident()) in self._busy:
            raise SwapError(signals.REENTERED)
        with signals.atomic:
            self._busy.add(thread)
            try:
                yield
            except _BROKEN as error:
                self._lose(f"the service at {str(self._path)!r} has gone ({error})")
                self.raise_if_closed()
            except BaseException as error:
                # The daemon may be waiting for a batch that it will never get.
                self._lose(f"a request was cut short by {error!r}")
                raise
            finally:
                self._busy.discard(thread)

    def _lose(self, because: str) -> None:
        """Memory that is leased stays ours, and whole, until its last lease ends."""
        if not self.closed_because:
            self.closed_because = f"{because}. Resume from a checkpoint"
            self._is_lost = True
            self._hang_up_lanes()
            if not self.leases:
                self._leave()

    def _hang_up_lanes(self) -> None:
        for lane in self._lanes:
            lane.channel.hang_up()

    def _leave(self) -> None:
        self.arena.detach()  # first, since the daemon then gives our leases to others
        self._control.hang_up()

    def _collect(self, lane: Lane, undo: m.Note | None) -> None:
        """Takes the reply to a request whose sender has stopped waiting."""
        with contextlib.suppress(SwapError), self._talking():
            self._undo(m.replies.decode(lane.channel.receive(m.MAX_BYTES)), undo)

    def _undo(self, reply: object, undo: m.Note | None) -> None:
        if undo and isinstance(reply, m.Done) and reply.offsets is not None:
            self.notes.append(undo)

    def _await_orphans(self) -> None:
        """A later request must not overtake theirs, or use their lanes."""
        for orphan in list(self._orphans):
            orphan.join()
            with contextlib.suppress(ValueError):
                self._orphans.remove(orphan)

    def _send(self, lane: Lane, request: m.Request | None, fds: Sequence[int] = ()) -> None:
        notes, frames = self.notes, []
        with self._numbering:
            taken = [notes.popleft() for _ in range(len(notes))]
            while len(taken) > _MAX_NOTES:
                frames.append(m.framed(m.Batch(next(self._numbers), taken[:_MAX_NOTES], None)))
                del taken[:_MAX_NOTES]
            frames.append(m.framed(m.Batch(next(self._numbers), taken, request)))
        data = b"".join(frames)
        if fds:
            data = data[socket.send_fds(lane.channel.socket, [data[:1]], fds) :]
        lane.channel.socket.sendall(data)

    def _stall(self, lane: Lane) -> None:
        with stall_label():
            while not lane.replies.poll(0):
                self.raise_if_closed()
                signals.while_waiting()
                await_input(lane.channel.socket.fileno(), 50)

    def _open_lane(self) -> Lane:
        self._lanes.append(lane := Lane(self._greet(self.welcome.session)[0]))
        return lane

    def _greet(self, session: str | None) -> tuple[Channel, m.Welcome]:
        refusal = f"Cannot connect to the service at {str(self._path)!r}"
        with contextlib.ExitStack() as undo:
            try:
                channel = Channel(undo.enter_context(dial(self._path, _PATIENCE_SECONDS)))
                if (uid := channel.peer()[1]) != os.geteuid():
                    raise StorageError(f"{refusal}: it belongs to user {uid}, not to this one.")
                channel.socket.sendall(m.framed(m.Hello(m.VERSION, session)))
                reply = m.replies.decode(channel.receive(m.MAX_BYTES, with_file=True))
            except _BROKEN as error:
                raise StorageError(f"{refusal}: {error}. Is `swapstore serve` running?") from None
            if not (isinstance(reply, m.Welcome) and channel.files):
                raise StorageError(f"{refusal}: {getattr(reply, 'message', 'it sent no memory')}.")
            undo.pop_all()
        channel.socket.settimeout(None)
        return channel, reply

    def _keep(self) -> None:
        """Exchanges heartbeats, and sends the notes that no request has taken along."""
        control, silent_beats = self._control.socket, 0
        control.settimeout(m.BEAT_SECONDS)
        mail = threading.Thread()
        try:
            # Counted in beats, so that a process that was itself stopped blames nobody.
            while silent_beats * m.BEAT_SECONDS < _PATIENCE_SECONDS and not self.closed_because:
                try:
                    if not control.recv(1024):
                        raise EOFError("it closed the connection")
                    control.send(b"\0")
                    silent_beats = 0
                except TimeoutError:
                    silent_beats += 1
                if self.notes and not silent_beats and not mail.is_alive():
                    with contextlib.suppress(StorageError):  # then the next request takes them
                        mail = _start(self._send_quietly)  # it could block, and silence must count
            self._lose(f"the service at {str(self._path)!r} has stopped answering")
        except (OSError, EOFError) as error:
            self._lose(f"the service at {str(self._path)!r} has gone ({error})")

    def _send_quietly(self) -> None:
        with contextlib.suppress(SwapError):
            self.send_notes()


def _start(function: Callable[..., None], *args: object) -> threading.Thread:
    return start_thread(function, *args, name="swapstore-client")

"""A client's connections to the daemon: its batches, its lanes and its heartbeat."""

import contextlib
import ctypes
import itertools
import mmap
import os
import queue
import select
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import msgspec

from swapstore import errors
from swapstore.aio import await_input
from swapstore.errors import StorageError, SwapError
from swapstore.service import messages as m
from swapstore.service.sockets import Channel, ProtocolError, dial
from swapstore.store.arena import Arena
from swapstore.store.blockstore import stall_label
from swapstore.store.interrupts import Shield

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


class Connection(Shield):
    def __init__(self, path: Path) -> None:
        self.closed_because: str | None = None
        self.stall_seconds = 0.0
        self.notes: deque[m.Note] = deque()  # finalizers may add to it anywhere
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
        self._keeper = threading.Thread(target=self._keep, name="swapstore-keeper", daemon=True)
        self._keeper.start()
        self._raise_shield()

    def is_mine(self) -> bool:
        return threading.get_ident() in self._busy

    def raise_if_closed(self) -> None:
        if self.closed_because:
            raise StorageError(f"This store cannot be used: {self.closed_because}.")

    def take_lane(self) -> Lane:
        """The daemon counts on a lane that holds a lease asking for nothing else."""
        with contextlib.suppress(queue.Empty):
            return self._idle.get_nowait()
        if next(self._opened) < m.MAX_LANES:
            with self._talking():
                return self._open_lane()
        return self._idle.get()

    def give_back(self, lane: Lane) -> None:
        self._idle.put(lane)

    @contextlib.contextmanager
    def lane(self) -> Iterator[Lane]:
        lane = self.take_lane()
        try:
            yield lane
        finally:
            self.give_back(lane)

    def ask(self, lane: Lane, request: m.Request, undo: m.Note | None = None) -> m.Done:
        """If Ctrl-C comes while a lease is being granted, `undo` is noted."""
        done = None
        try:
            with self._talking():
                self._send(lane, request)
                if not lane.replies.poll(_QUICK_MS):
                    self._stall(lane)
                reply = m.replies.decode(lane.channel.receive(m.MAX_BYTES))
                done = reply if isinstance(reply, m.Done) else None
        except KeyboardInterrupt:
            if undo and done and done.offsets is not None:
                self.notes.append(undo)
            raise
        if isinstance(reply, m.Failure):
            self.raise_if_closed()
            raise errors.of_kind(reply.kind, reply.message)
        assert done
        return done

    def send_notes(self, lane: Lane | None = None) -> None:
        with self._talking(), contextlib.nullcontext() if lane else self._mailing:
            self._send(lane or self._mail, None)

    def close(self) -> None:
        self._hang_up()
        self._lower_shield()

    def abandon(self, because: str) -> None:
        """For a forked child, whose copies of the sockets would keep a dead parent's session."""
        self.closed_because = because
        for channel in (self._control, *(lane.channel for lane in self._lanes)):
            channel.socket.close()

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        self.raise_if_closed()
        if (thread := threading.get_ident()) in self._busy:
            raise SwapError(
                "A signal handler or finalizer used the store while it was busy on the same "
                "thread. Set a flag there, and use the store from the main loop."
            )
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
        self._raise_interrupt()

    def _lose(self, because: str) -> None:
        if not self.closed_because:
            self.closed_because = f"{because}. Resume from a checkpoint"
            self._hang_up()

    def _hang_up(self) -> None:
        """Wakes all who wait."""
        self.arena.detach()  # first, since the daemon then gives our leases to others
        for channel in (self._control, *(lane.channel for lane in self._lanes)):
            channel.hang_up()

    def _send(self, lane: Lane, request: m.Request | None) -> None:
        notes, frames = self.notes, []
        with self._numbering:
            taken = [notes.popleft() for _ in range(len(notes))]
            while len(taken) > _MAX_NOTES:
                frames.append(m.framed(m.Batch(next(self._numbers), taken[:_MAX_NOTES], None)))
                del taken[:_MAX_NOTES]
            frames.append(m.framed(m.Batch(next(self._numbers), taken, request)))
        lane.channel.socket.sendall(b"".join(frames))

    def _stall(self, lane: Lane) -> None:
        started = time.perf_counter()
        with stall_label():
            while not lane.replies.poll(0):
                self.raise_if_closed()
                await_input(lane.channel.socket.fileno(), 50)
        self.stall_seconds += time.perf_counter() - started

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
                    mail = threading.Thread(target=self._send_quietly, daemon=True)
                    mail.start()  # since it could block, and the silence must still be counted
            self._lose(f"the service at {str(self._path)!r} has stopped answering")
        except (OSError, EOFError) as error:
            self._lose(f"the service at {str(self._path)!r} has gone ({error})")

    def _send_quietly(self) -> None:
        with contextlib.suppress(SwapError):
            self.send_notes()

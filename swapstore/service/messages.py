"""The protocol. A message is its length in four bytes, and then typed MessagePack.

A client opens a *control* connection, which carries only heartbeats and ends the session when it
closes, and a *lane* for each thread that is using the store. A lane carries batches, one at a time:
*notes*, which need no answer, and at most one *request*. Batches are numbered across a client's
lanes, and their notes take effect in that order. The client numbers its own blocks and leases.
"""

import struct
from typing import Annotated

import msgspec
from msgspec import Meta

from swapstore.aio import MAX_OPERANDS, Geometry
from swapstore.store import Access, Stats

VERSION = 3
MAX_BYTES = 16 << 20
MAX_HELLO_BYTES = 1024
MAX_TEXT = 300
MAX_LANES = 64
MAX_SLICES = 1 << 16
BEAT_SECONDS = 0.25
LENGTH = struct.Struct("<I")

Number = Annotated[int, Meta(ge=0, lt=1 << 62)]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]


class Hello(msgspec.Struct):
    """The same in every version, as is `Failure`."""

    version: int
    session: Text | None = None  # the one that this lane joins


class Message(msgspec.Struct, array_like=True, tag=True, forbid_unknown_fields=True):
    pass


class Failure(Message):
    kind: str
    message: str


class Welcome(Message):
    """On a control connection it comes with the pool's file, and on a lane with its buffer's."""

    session: str
    geometry: Geometry
    budget: int
    pool_bytes: int
    capacity: int  # the most that a client can lease at once
    small_limit: int  # a block up to this size may share a request with others
    buffer_bytes: int
    folders: list[bytes]
    io_method: str


class Allocate(Message):
    block: Number
    nbytes: Number
    name: Text
    group: Text


class Rename(Message):
    block: Number
    name: Text


class Clear(Message):
    block: Number


class Free(Message):
    block: Number


class Prefetch(Message):
    blocks: list[Number]


class Release(Message):
    lease: Number
    failed: bool
    sums: bytes = b""


class SkippedStep(Message):
    pass


class Lease(Message):
    lease: Number
    accesses: list[tuple[Number, Access]]
    lasting: bool


class LeaseSlice(Message):
    lease: Number
    block: Number
    count: Annotated[int, Meta(ge=1, le=MAX_SLICES)]
    indices: Annotated[list[Number], Meta(min_length=1, max_length=MAX_SLICES)]


class AllocateInPlace(Message):
    """It comes with a descriptor for each of `files`."""

    block: Number
    nbytes: Number
    name: Text
    files: list[tuple[Text, int, int]]  # the path, for messages; the size and the mtime
    spans: list[tuple[Number, Number, Number]]  # an index into `files`, an offset and a length


class Copy(Message):
    """Asks for a lease to copy through. Without one, the bytes go by way of `Stream`."""

    lease: Number
    block: Number
    first: Number
    end: Number
    writing: bool
    cache: bool


class Stream(Message):
    """Copies between a block and the lane's buffer."""

    block: Number
    first: Number
    end: Number
    writing: bool


class Operands(msgspec.Struct, array_like=True):
    blocks: Annotated[list[Number], Meta(max_length=MAX_OPERANDS)]
    count: Number
    rule: Number  # an index into the request's


class Update(Message):
    key: Number | None
    rules: list[tuple[Text, dict[Text, bool | int | float | Text]]]  # each one's name and settings
    updates: list[Operands]
    now: bool = False


class MarkFailed(Message):
    block: Number
    cause: Text


class ClearIfLost(Message):
    block: Number


class Finish(Message):
    flush: bool


class Count(Message):
    pass


class Done(Message):
    offsets: list[int] | None = None  # of a lease's blocks
    wants_sums: bool = False
    was_lost: bool = False
    stats: Stats | None = None
    stalled: bool = False  # the daemon was waiting for a drive or an update meanwhile


Note = Allocate | Rename | Clear | Free | Prefetch | Release | SkippedStep
Request = (
    Lease
    | LeaseSlice
    | AllocateInPlace
    | Copy
    | Stream
    | Update
    | MarkFailed
    | ClearIfLost
    | Finish
    | Count
)


class Batch(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    number: Number
    notes: list[Note]
    request: Request | None


hellos = msgspec.msgpack.Decoder(Hello)
batches = msgspec.msgpack.Decoder(Batch)
replies = msgspec.msgpack.Decoder(Done | Welcome | Failure)


def framed(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


def as_text(text: str) -> str:
    return text[:MAX_TEXT].encode(errors="replace").decode()

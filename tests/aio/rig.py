"""A pipeline with one operand's worth of memory and swap space, and no store above it."""

import ctypes
import mmap
import random
from array import array

from swapstore.aio import DRIVE_SHIFT, READ, SUM, WRITE, Geometry, Pipeline, SwapFile

PAGE, REQUEST, REQUESTS, SLOTS = 8192, 32768, 48, 6
SIZE = REQUESTS * REQUEST


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class Rig:
    def __init__(self, folder, backend, drives=2, queue_depth=4):
        self.files = [SwapFile(folder) for _ in range(drives)]
        for file in self.files:
            file.grow(SIZE // drives)
        self.places = array(
            "Q", (i % drives << DRIVE_SHIFT | i // drives * REQUEST for i in range(REQUESTS))
        )
        self.sums = array("I", bytes(4 * SIZE // PAGE))
        self.memory = mmap.mmap(-1, SIZE)
        self.staging = mmap.mmap(-1, SLOTS * REQUEST)
        geometry = Geometry(4096, PAGE, REQUEST, SLOTS, queue_depth)
        self.pipeline = Pipeline(self.files, geometry, address_of(self.staging), 2, backend)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.pipeline.stop()
        for file in self.files:
            file.close()

    def operand(self, flags, staged=False):
        address = 0 if staged else address_of(self.memory)
        return address, self.places.buffer_info()[0], self.sums.buffer_info()[0], 1, 1, flags

    def wait_for(self, results, count=1):
        while len(results) < count:
            self.pipeline.wait(self.pipeline.seen, 1000)
            self.pipeline.reap()

    def run(self, flags, first=0, end=SIZE, kernel=None):
        """Returns the job's failure, or None. A job with a kernel is staged."""
        results = []
        operands = [self.operand(flags, staged=kernel is not None)]
        self.pipeline.submit(operands, first, end, results.append, kernel)
        self.wait_for(results)
        return results[0]

    def write_random(self, seed=0, size=SIZE):
        self.memory[:size] = data = random.Random(seed).randbytes(size)
        assert self.run(SUM | WRITE, end=size) is None
        return data

    def read(self, size=SIZE):
        self.memory[:] = b"\xff" * SIZE
        assert self.run(READ, end=size) is None
        return self.memory[:size]

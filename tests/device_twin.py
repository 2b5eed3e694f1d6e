"""The CPU twin of `swapstore.paging.device.cuda.Cuda`.

It has memory of its own, which is poisoned when it is allocated and when it is released, and its
copies run late, on their own threads. So a missing wait gives NaNs on any machine. Kernels really
run at once, but a copy or a kernel that would have raced one on a real device gets poison instead.

`python device_twin.py SCRIPT...` runs a script in which the CPU has a tier, on the twin.
"""

import collections
import contextlib
import ctypes
import itertools
import os
import queue
import random
import runpy
import sys
import threading
import time

import torch

POISON = 0xFF
HOME = "the default stream"


class Event:
    def __init__(self, follows=()):
        self.follows = dict(follows)  # for each stream, the last of its kernels that it comes after
        self.done = threading.Event()
        self.time = None

    def synchronize(self):
        self.done.wait()

    def query(self):
        return self.done.is_set()

    def elapsed_time(self, later):
        return 1000 * (later.time - self.time)


class Twin:
    total = 1 << 20  # of which a tier takes a quarter by default
    enforced = False  # whether allocating more than that fails
    delay = 0.0002  # the longest before a copy starts
    busy_until = 0  # when the kernels that have been queued would end

    def __init__(self, device, host_view=lambda tensor: tensor):
        self.device = device
        self.held = self.peak = self.fetches = 0
        self.foreign = 0  # stands for activations
        self.registered = {}
        self.observer = None
        self.stream = HOME
        self.follows = collections.defaultdict(dict)  # for each stream, as an event's
        self._reserved = self._peak_allocated = 0
        self._host_view = host_view
        self._serials = itertools.count()
        self._last_write = {}
        self._lanes = {True: queue.SimpleQueue(), False: queue.SimpleQueue()}
        self._lock = threading.Lock()
        self._running = set()

    @contextlib.contextmanager
    def on(self, stream):
        before, self.stream = self.stream, stream
        yield
        self.stream = before

    def memory(self):
        used = self.held + self.foreign
        return used, max(0, self.total - max(used, self._reserved)), self.total

    def peak_allocated(self):
        return self._peak_allocated

    def empty_cache(self):
        self._reserved = 0

    def register(self, address, size):
        self.registered[address] = size
        return True

    def unregister(self, address):
        del self.registered[address]

    def allocate(self, nbytes):
        self.demand(nbytes)
        with torch.inference_mode(False):
            memory = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        self._poison(memory)
        self.held += nbytes
        self.peak = max(self.peak, self.held)
        with self.on(HOME):
            self._note_write(memory)  # by its previous owner
            return memory, self.record()

    def demand(self, nbytes):
        """As an allocation of that size that is freed again at once."""
        needed = self.held + self.foreign + nbytes
        if self.enforced and needed > self.total:
            self.observer()
            raise torch.OutOfMemoryError("The twin is out of memory.")
        self._reserved = max(self._reserved, needed)
        self._peak_allocated = max(self._peak_allocated, needed)

    def release(self, memory):
        self._poison(memory)
        self.held -= len(memory)
        del self._last_write[_key(memory)]

    def use(self, memory, writing):
        if not self._is_after_last_write(self.follows[self.stream], memory):
            self._poison(memory)
        if writing:
            self._note_write(memory)

    def record(self):
        self.follows[self.stream][self.stream] = next(self._serials)
        event = Event(self.follows[self.stream])
        event.done.set()
        return event

    def timestamp(self):
        event = Event()
        event.time = max(time.perf_counter(), self.busy_until)
        event.done.set()
        return event

    def wait(self, event):
        event.synchronize()
        own = self.follows[self.stream]
        own |= {
            stream: max(serial, own.get(stream, -1)) for stream, serial in event.follows.items()
        }

    def start_copying(self, uploading):
        pass

    def copy(self, target, source, uploading, after):
        host, device = (source, target) if uploading else (target, source)
        first, end = host.data_ptr(), host.data_ptr() + len(host)
        for start, size in list(self.registered.items()):
            assert end <= start or start + size <= first or start <= first <= end <= start + size
        event = Event()
        with self._lock:
            self._lanes[uploading].put((target, source, device, after, event))
            if uploading not in self._running:
                self._running.add(uploading)
                threading.Thread(target=self._drain, args=(uploading,), daemon=True).start()
        return event

    def fetch(self, scalars, computed):
        self.fetches += 1
        return torch.stack(scalars).tolist()

    def on_out_of_memory(self, observer):
        self.observer = observer

    def _note_write(self, memory):
        serial = self.follows[self.stream][self.stream] = next(self._serials)
        self._last_write[_key(memory)] = self.stream, serial

    def _is_after_last_write(self, follows, memory):
        stream, serial = self._last_write.get(_key(memory), (None, -1))
        return follows.get(stream, -1) >= serial

    def _drain(self, uploading):
        chance, lane = random.Random(), self._lanes[uploading]
        while True:
            try:
                target, source, device, after, event = lane.get(timeout=0.05)
            except queue.Empty:
                with self._lock:
                    if lane.empty():
                        self._running.remove(uploading)
                        return
                continue
            time.sleep(self.delay * chance.uniform(0.25, 1))
            if self._is_after_last_write(after.follows, device):
                ctypes.memmove(self._address(target), self._address(source), len(target))
                self._last_write[_key(device)] = None, -1  # over, for whoever waits for the copy
            else:
                self._poison(target)
            del target, source, device
            event.done.set()

    def _poison(self, memory):
        if len(memory):
            ctypes.memset(self._address(memory), POISON, len(memory))

    def _address(self, memory):
        return (memory if memory.is_cpu else self._host_view(memory)).data_ptr()


def _key(memory):
    return memory.untyped_storage()._cdata


if __name__ == "__main__":
    from swapstore.paging import device

    device.BACKENDS["cpu"] = Twin
    del sys.argv[0]
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")

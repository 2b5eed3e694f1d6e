"""The CPU twin of `swapstore.paging.device.cuda.Cuda`.

It has memory of its own, which is poisoned when it is allocated and when it is released, and its
copies run late, on their own threads. So a missing wait gives NaNs on any machine. Kernels really
run at once, but a copy that would have raced one on a real device moves poison instead.
"""

import ctypes
import itertools
import queue
import random
import threading
import time

import torch

POISON = 0xFF


class Event:
    def __init__(self, serial=None):
        self.serial = serial  # its place among the kernels, if it was recorded there
        self.done = threading.Event()

    def synchronize(self):
        self.done.wait()


class Twin:
    total = 1 << 20  # of which a tier takes a quarter by default
    enforced = False  # whether allocating more than that fails
    delay = 0.0002  # the longest before a copy starts

    def __init__(self, device, host_view=lambda tensor: tensor):
        self.device = device
        self.held = self.peak = 0
        self.foreign = 0  # stands for activations
        self.registered = None
        self.observer = None
        self._host_view = host_view
        self._serials = itertools.count()
        self._last_write = {}
        self._lanes = {True: queue.SimpleQueue(), False: queue.SimpleQueue()}
        self._lock = threading.Lock()
        self._running = set()

    def memory(self):
        used = self.held + self.foreign
        return used, self.total - used, self.total

    def register(self, address, size):
        self.registered = range(address, address + size)
        return True

    def unregister(self, address):
        assert address == self.registered.start
        self.registered = None

    def allocate(self, nbytes):
        self.demand(nbytes)
        with torch.inference_mode(False):
            memory = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        self._poison(memory)
        self.held += nbytes
        self.peak = max(self.peak, self.held)
        self._last_write[id(memory)] = next(self._serials)  # by its previous owner
        return memory

    def demand(self, nbytes):
        """Fails as an allocation of that size would."""
        if self.enforced and self.held + self.foreign + nbytes > self.total:
            self.observer()
            raise torch.OutOfMemoryError("The twin is out of memory.")

    def release(self, memory):
        self._poison(memory)
        self.held -= len(memory)
        del self._last_write[id(memory)]

    def use(self, memory, writing):
        if writing:
            self._last_write[id(memory)] = next(self._serials)

    def record(self):
        event = Event(next(self._serials))
        event.done.set()
        return event

    def wait(self, event):
        event.synchronize()

    def copy(self, target, source, uploading, after):
        host, device = (source, target) if uploading else (target, source)
        assert self.registered is None or host.data_ptr() in self.registered
        event = Event()
        with self._lock:
            self._lanes[uploading].put((target, source, device, after, event))
            if uploading not in self._running:
                self._running.add(uploading)
                threading.Thread(target=self._drain, args=(uploading,), daemon=True).start()
        return event

    def on_out_of_memory(self, observer):
        self.observer = observer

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
            if after.serial > self._last_write.get(id(device), -1):
                ctypes.memmove(self._address(target), self._address(source), len(target))
            else:
                self._poison(target)
            del target, source, device
            event.done.set()

    def _poison(self, memory):
        if len(memory):
            ctypes.memset(self._address(memory), POISON, len(memory))

    def _address(self, memory):
        return (memory if memory.is_cpu else self._host_view(memory)).data_ptr()

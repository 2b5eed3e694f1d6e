from aio.disks import backend, disk, fake_library

__all__ = ["backend", "disk", "fake_library"]

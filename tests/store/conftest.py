from aio.disks import backend, disk, fake_library
from narrow_rule import narrow_rule

__all__ = ["backend", "disk", "fake_library", "narrow_rule"]

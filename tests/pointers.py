"""Kernels that follow raw pointers, on any device."""

import torch


def bytes_at(address, like):
    storage = torch._C._construct_storage_from_data_pointer(address, like.device, like.nbytes)
    return torch.empty(0, dtype=torch.uint8, device=like.device).set_(storage)


def raw_bytes(tensor):
    return bytes_at(tensor.data_ptr(), tensor)


def read_raw(tensor):
    result = torch.empty_like(tensor, requires_grad=False)
    raw_bytes(result).copy_(raw_bytes(tensor))
    return result


def zero_raw(tensor):
    raw_bytes(tensor).zero_()

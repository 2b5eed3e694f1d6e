"""Reads compact state as docs/checkpoint-format.md describes it, without the kernels."""

import torch


def plain(tensor):
    if hasattr(tensor, "full_tensor"):  # gloo gathers no int16
        wide = tensor.int() if tensor.dtype == torch.int16 else tensor
        tensor = wide.full_tensor().to(tensor.dtype)
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())


def moment_of(state, name):
    if name in state:
        return plain(state[name]).float()
    codes = plain(state[f"{name}_codes"]).int()
    scales = plain(state[f"{name}_scales"]).int().view(-1).repeat_interleave(32)
    scales = scales[: codes.numel()].view(codes.shape)
    steps = codes if name.endswith("_sq") else codes % 128
    bits = (scales - scales % 16 + (steps << scales % 8)) * (steps > 0)
    return (bits << 16).view(torch.float32) * torch.where(codes == steps, 1, -1)


def master_of(weight, state):
    values = plain(weight).float()
    if "master_remainder" not in state:
        return plain(state.get("master", values))
    remainder = plain(state["master_remainder"])
    if weight.dtype == torch.float16:
        last_place = 2.0 ** (values.abs().clamp(2**-14).frexp().exponent - 11)
        return values + remainder * last_place / 256
    unit = 256 if remainder.dtype == torch.int8 else 1
    return (values.view(torch.int32) + remainder.int() * unit).view(torch.float32)

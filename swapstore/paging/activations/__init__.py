"""Offloading of the tensors that autograd saves for backward. Start at `offloading`."""

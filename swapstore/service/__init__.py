"""The daemon that shares one store among a user's processes, and its thin client."""

from swapstore.service.client import connect

__all__ = ["connect"]

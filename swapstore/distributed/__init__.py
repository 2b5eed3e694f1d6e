"""The process group, sharding with FSDP2, and the ranks' agreement."""

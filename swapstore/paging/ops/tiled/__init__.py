"""Operations on tensors that are larger than the pool, a tile at a time. Start at `operators`."""

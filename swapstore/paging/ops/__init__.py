"""How an operation on a paged tensor runs. Start at `dispatch`."""

"""What one backward pass will do, read from its graph before it runs."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from swapstore import internals

Node = Any  # autograd's


class Graph:
    def __init__(self, roots: Iterable[Any]) -> None:
        """`roots` are tensors, or their gradient edges."""
        # For each leaf's accumulator, the nodes that send it a gradient, and their output's number.
        self.senders: dict[Node, list[tuple[Node, int]]] = {}
        self.has_hidden_passes = False  # as a re-entrant checkpoint has
        uses: Counter[Node] = Counter()
        starts = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
        nodes: list[Node] = [node for node in dict.fromkeys(starts) if node is not None]
        while nodes:
            node = nodes.pop()
            self.has_hidden_passes |= isinstance(node, BackwardCFunction)
            for number, (target, _) in enumerate(node.next_functions):
                if type(target) is internals.AccumulateGrad:
                    self.senders.setdefault(target, []).append((node, number))
                elif target is not None:
                    uses[target] += 1
                    if uses[target] == 1:
                        nodes.append(target)
        # Autocast's cache decides whether those uses' gradients are added in 16 bits.
        self.reuses_a_cast = any(
            isinstance(accumulator.variable, torch.nn.Parameter)
            and sum(uses[node] for node, _ in senders if node.name() == "ToCopyBackward0") > 1
            for accumulator, senders in self.senders.items()
            if len(senders) > 1 or uses[senders[0][0]] > 1
        )

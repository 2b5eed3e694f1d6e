"""Several optimizers as one, so that a single checkpoint holds them and is replaced as a whole."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from swapstore.optim.base import all_parameters
from swapstore.paging.patches.unfinished import unfinished_steps


class Joined(Optimizer):
    """It can be saved and loaded, and nothing else."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = members
        self.defaults = {}
        self.param_groups = [group for member in members for group in member.param_groups]
        if any(member in unfinished_steps for member in members):
            unfinished_steps.add(self)

    @property
    def state(self) -> Any:  # type: ignore[override]
        """Without that of shared parameters, of which each member has its own."""
        states = [pair for member in self.members for pair in member.state.items()]
        merged = dict(states)
        return merged if len(merged) == len(states) else {}

    def state_dict(self) -> dict[str, Any]:
        states: dict[int, Any] = {}
        groups, first = [], 0
        for member in self.members:
            own = member.state_dict()
            states |= {first + index: state for index, state in own["state"].items()}
            groups += _shifted(own["param_groups"], first)
            first += len(all_parameters(member))
        return {"state": states, "param_groups": groups}

    def parts_of(self, state_dict: dict[str, Any]) -> list[tuple[Optimizer, dict[str, Any]]]:
        parts, remaining = [], iter(state_dict["param_groups"])
        for member in self.members:
            groups = [next(remaining) for _ in member.param_groups]
            indices = {index for group in groups for index in group["params"]}
            states = {index: s for index, s in state_dict["state"].items() if index in indices}
            parts.append((member, {"state": states, "param_groups": groups}))
        return parts


def members_of(optimizer: Optimizer | None) -> Sequence[Optimizer]:
    return optimizer.members if isinstance(optimizer, Joined) else [optimizer] if optimizer else []


def _shifted(groups: list[dict[str, Any]], first: int) -> list[dict[str, Any]]:
    return [group | {"params": [first + index for index in group["params"]]} for group in groups]

"""The optimizers whose last step began to change things and has not ended."""

from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from swapstore.paging.access import versions_of
from swapstore.paging.shards import local_of


class _UnfinishedSteps:
    """A set. The state of an optimizer that is in it must not be saved."""

    def __init__(self) -> None:
        self._versions: WeakKeyDictionary[Optimizer, list[object] | None] = WeakKeyDictionary()

    def add(self, optimizer: Optimizer, unless_unchanged: bool = False) -> None:
        """With `unless_unchanged` it counts from its first change, as a closure may fail first."""
        conditional = unless_unchanged and optimizer not in self
        self._versions[optimizer] = _versions_of(optimizer) if conditional else None

    def discard(self, optimizer: Optimizer) -> None:
        self._versions.pop(optimizer, None)

    def __contains__(self, optimizer: object) -> bool:
        if not (isinstance(optimizer, Optimizer) and optimizer in self._versions):
            return False
        versions = self._versions[optimizer]
        return versions is None or versions != _versions_of(optimizer)


unfinished_steps = _UnfinishedSteps()


def _versions_of(optimizer: Optimizer) -> list[object]:
    """Of its weights and their state. A counter that is still zero is as good as none."""
    values = [p for group in optimizer.param_groups for p in group["params"]]
    for state in vars(optimizer).get("state", {}).values():
        values += state.values() if isinstance(state, dict) else [state]
    versions = (_version_of(value) for value in values)
    return [version for version in versions if version != 0]


def _version_of(value: object) -> object:
    if not isinstance(value, Tensor):
        return value if isinstance(value, int | float) else id(value)
    return versions_of([local_of(value)])[0]

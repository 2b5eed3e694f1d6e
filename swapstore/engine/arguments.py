"""Finds a class by the name that a config gives it, and checks the arguments that go with it."""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Model = TypeVar("Model", bound=BaseModel)


def find_name(given: object, names: Collection[str]) -> str:
    """The name that `given` spells in any letter case. Raises ValueError if there is none."""
    by_lowered = {name.lower(): name for name in names}
    if (name := by_lowered.get(str(given).strip().lower())) is None:
        raise ValueError(f"{given!r:.80} is not supported; choose from {', '.join(sorted(names))}")
    return name


def parameters_of(factory: Callable[..., Any]) -> dict[str, bool]:
    """Its parameters after the first, and whether each is required."""
    parameters = list(inspect.signature(factory).parameters.values())[1:]
    return {p.name: p.default is p.empty for p in parameters if p.kind is not p.VAR_KEYWORD}


def check_names(given: Collection[str], known: Mapping[str, bool], where: str, owner: str) -> None:
    """Refuses missing and unknown arguments: ignoring a misspelt one would change the results."""
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name.lower()[:100], known, 1)
            hint = f" (did you mean {near[0]!r}?)" if near else ""
            raise ValueError(f"{owner} takes no {where}.{name:.80}{hint}")
    if missing := [name for name, required in known.items() if required and name not in given]:
        raise ValueError(f"{owner} needs {', '.join(f'{where}.{name}' for name in missing)}")


def validate(model: type[Model], given: Mapping[str, Any], where: str) -> Model:
    """Builds the model, or raises a ValueError that names the first bad value."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(
            f"{where}.{first['loc'][0]}: {first['msg']} (got {first['input']!r:.80})"
        ) from None

"""What was released can be added to, but not removed or changed."""

import ast
import json
from pathlib import Path

from compatibility import surface

import swapstore

RELEASED = json.loads((Path(__file__).parent / "released/surface.json").read_text())


def test_the_released_surface_is_still_there(tmp_path):
    present = surface.describe(tmp_path)
    assert not RELEASED.keys() - present.keys()
    lost = {name: {*facts} - {*present[name]} for name, facts in RELEASED.items()}
    assert not {name: facts for name, facts in lost.items() if facts}


def test_only_optional_arguments_at_the_end_can_be_added():
    released = {*surface.signature_facts(lambda a, b=1: None)}
    assert released <= {*surface.signature_facts(lambda a, b=1, c=2, *, d=3: None)}
    for changed in (
        lambda a: None,
        lambda a, b=2: None,
        lambda a, c=1: None,
        lambda a, *, b=1: None,
        lambda a, c=2, b=1: None,
        lambda a, b=1, *, c: None,
    ):
        assert not released <= {*surface.signature_facts(changed)}


def test_only_paging_touches_a_tensors_storage():
    package = Path(swapstore.__file__).parent
    users = {
        path.relative_to(package)
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if "_storage" in (getattr(node, "attr", None), getattr(node, "value", None))
    }
    assert {path.parts[0] for path in users} == {"paging"}, users

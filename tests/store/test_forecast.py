from array import array

from swapstore.store.blocks import Block, Segment
from swapstore.store.forecast import NEVER, Forecast, Need


class Script:
    """A forecast of blocks named by letters, 100 bytes each."""

    def __init__(self, accesses=""):
        self.forecast = Forecast()
        self.blocks = {}
        self.play(accesses)

    def block(self, name):
        if name not in self.blocks:
            self.blocks[name] = Block(Segment(100, 100, array("I"), None, None, name), 100, name)
        return self.blocks[name]

    def play(self, accesses):
        """A bar is a mark, and a capital is an access that needs no fetch."""
        for name in accesses:
            if name == "|":
                self.forecast.mark("step")
            else:
                need = Need.CONTENTS if name.islower() else Need.NOTHING
                self.forecast.record(self.block(name.lower()).segment, need, 100)

    def distances(self, names):
        return [self.forecast.distance(self.block(name).segment) for name in names]

    def upcoming(self, window):
        names = ""
        while expected := self.forecast.upcoming(window):
            names += expected[0].name
            self.forecast.pass_upcoming()
        return names


def test_without_a_repeat_nothing_is_expected_and_the_stalest_is_farthest():
    script = Script("abc")
    a, b, c = script.distances("abc")
    assert a > b > c >= NEVER
    assert script.upcoming(1000) == ""


def test_a_repeat_is_followed():
    script = Script("abcdef" + "ab")
    assert script.distances("cdefab") == [0, 1, 2, 3, 4, 5]
    assert script.upcoming(300) == "cde"
    assert script.forecast.horizon == 3
    script.play("c")
    assert script.upcoming(300) == "f"


def test_backward_is_told_from_forward():
    script = Script("abcde" + "dcb" + "ab")
    assert script.upcoming(300) == "cde"
    script.play("cde" + "d")
    assert script.upcoming(200) == "cb"


def test_a_step_of_micro_batches_is_predicted_as_a_whole():
    step = "abc" * 3 + "xy|"
    script = Script(step * 2)
    for remaining in (9, 6, 3):
        assert script.distances("x") == [remaining]
        script.play("abc")
    assert script.upcoming(200) == "xy"


def test_skipped_and_new_modules_do_not_lose_the_place():
    script = Script("|abcdefgh|" + "ab" + "e")
    assert script.upcoming(200) == "fg"
    script.play("z")
    assert script.distances("fgh") == [0, 1, 2]


def test_what_needs_no_fetch_is_expected_but_not_fetched():
    script = Script("|aBcdef|")
    script.block("c").segment.filled = script.block("d").segment.freed = True
    assert script.distances("b") == [1]
    assert script.upcoming(400) == "ae"


def test_a_hint_overrules_history_until_it_is_used_or_stale():
    script = Script("|abc|")
    script.block("c").segment.hinted_use = script.block("z").segment.hinted_use = 3
    assert script.distances("cz") == [0, 0]
    script.play("abc")
    assert script.distances("cz") == [2, 0]
    script.play("abc" * 100)
    assert script.distances("z")[0] >= NEVER


def test_history_is_bounded_and_forgetting_keeps_the_place():
    script = Script("z")
    for _ in range(3000):
        script.play("abcde|")
        assert script.forecast.now < 12 or script.distances("abcde") == [0, 1, 2, 3, 4]
    assert len(script.forecast._segments) <= 4096
    assert sum(len(block.segment.uses) for block in script.blocks.values()) <= 4096
    assert script.distances("z")[0] >= NEVER


def test_a_layer_that_is_used_in_turns_counts_once():
    script = Script()
    script.forecast.stay = 300
    script.play("|abababcdcdcdefefefghghgh" * 2 + "|")
    assert set(script.upcoming(400)) == set("abcd")


def test_transient_blocks_do_not_move_the_cursor():
    script = Script()
    for name in "xy":
        script.block(name).segment.is_transient = True
    script.play("abxycd" + "cxyba" + "bxycd" + "cxy")
    assert script.upcoming(200) == "ba"

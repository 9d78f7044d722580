"""A resource lives exactly as long as some `Pins` holds it."""

import pytest
import trio

from aenv.storage.pins import Pinnable, Pins
from aenv.tasks import gather


class Resource(Pinnable):
    def __init__(self, *parts):
        self.parts, self.events = parts, []

    def acquire(self, exits):
        self.events.append("acquired")
        exits.enter_context(Pins(*self.parts))
        exits.callback(self.events.append, "released")


def test_the_last_pin_releases_it_and_its_parts():
    whole = Resource(part := Resource())
    first, second = Pins(whole), Pins(whole)
    first.close()
    first.close()
    assert whole.events == part.events == ["acquired"]
    second.close()
    assert whole.events == part.events == ["acquired", "released"]


def test_replace_keeps_what_is_in_both_sets():
    old, both, new = Resource(), Resource(), Resource()
    with Pins(old, both) as pins:
        pins.replace(both, new)
        assert old.events == ["acquired", "released"]
        assert both.events == new.events == ["acquired"]


def test_closed_pins_take_nothing():
    (pins := Pins()).close()
    with pytest.raises(AssertionError, match="closed"):
        pins.add(Resource())


async def test_a_result_that_cancellation_drops_is_released(autojump_clock):
    resource = Resource()

    async def open_it():
        return pins.add(resource)

    with trio.move_on_after(1), Pins() as pins:
        await gather([open_it, trio.sleep_forever])
    assert resource.events == ["acquired", "released"]

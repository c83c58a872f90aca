import gc

import pytest

from octavo.common.collector import pausing_collection


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_collector_is_left_as_it_was(was_enabled):
    frozen = gc.get_freeze_count()
    (gc.enable if was_enabled else gc.disable)()
    try:
        with pytest.raises(KeyError), pausing_collection():
            raise KeyError if not gc.isenabled() else AssertionError
        assert gc.isenabled() == was_enabled
        assert bool(gc.get_freeze_count()) == bool(frozen)
    finally:
        gc.enable()

"""Pausing the collector leaves a calling program's own use of it as it was."""

import gc
from unittest import mock

import pytest

from convert.collector import collector_paused


@pytest.fixture
def collector(monkeypatch):
    stand_in = mock.Mock(spec=gc)
    stand_in.isenabled.return_value = True
    stand_in.get_freeze_count.return_value = 0
    monkeypatch.setattr("convert.collector.gc", stand_in)
    monkeypatch.setattr("convert.collector._caller_has_frozen", False)
    return stand_in


def pause():
    with collector_paused():
        pass


def test_frozen_objects_stay_frozen_and_are_counted_once(collector):
    pause()
    assert collector.unfreeze.call_count == 1

    collector.reset_mock()
    collector.get_freeze_count.return_value = 1_000_000
    pause()
    pause()
    assert (collector.unfreeze.call_count, collector.get_freeze_count.call_count) == (0, 1)
    assert collector.enable.call_count == 2


def test_a_collector_that_was_off_stays_off(collector):
    collector.isenabled.return_value = False
    pause()
    collector.enable.assert_not_called()

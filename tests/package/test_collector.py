"""Importing leaves the garbage collector alone, and a call leaves it as it was."""

import gc
import sys
from unittest import mock

import pytest

from convert.collector import collector_paused
from tests.support.command import ENVIRONMENT
from tests.support.waiting import run_program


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


def test_importing_does_not_touch_it():
    program = """
import gc
for name in ("disable", "enable", "freeze", "unfreeze", "set_threshold", "collect"):
    setattr(gc, name, lambda *_, name=name: print(name))
from convert import *
"""
    done = run_program([sys.executable, "-c", program], env=ENVIRONMENT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr

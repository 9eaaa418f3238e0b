"""One Ctrl-C ends a wait for the Hub, which would otherwise last for minutes."""

import signal
import subprocess

import pytest

from convert import hf2gguf
from tests.support.command import COMMAND, ENVIRONMENT, convert
from tests.support.hub import REPO, environment_for, from_hub

HEADER_READS = 6
NEVER = 200  # seconds; less than any of the waits, whose retries would stall too


def interrupt_when_stuck(hub, *options):
    output = ["--outfile", hub.folder.parent / "from-hub.gguf", "--model-name", "Tiny"]
    environment = ENVIRONMENT | environment_for(hub) | {"HF_HUB_DOWNLOAD_TIMEOUT": "300"}
    with subprocess.Popen(
        [*COMMAND, REPO, *output, *options],
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it as ignored
    ) as process:
        try:
            assert hub.is_stuck.wait(NEVER)
            process.send_signal(signal.SIGINT)
            messages = process.communicate(timeout=NEVER)[1]
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in messages) == (130, False), messages
    hub.fault = hub.hub_fault = lambda which: None


@pytest.mark.parametrize(("place", "fault"), [("/revision/", "pause"), (".safetensors", "stall")])
def test_while_listing_and_resolving(place, fault, hub):
    hub.hub_fault = lambda path: fault if place in path else None
    interrupt_when_stuck(hub, "--remote")


def test_ctrl_c_while_reading_headers(hub):
    hub.fault = lambda number: "pause"
    interrupt_when_stuck(hub, "--dry-run")


@pytest.mark.parametrize("fault", ["pause", "stall"])
def test_ctrl_c_while_writing(fault, hub):
    hub.fault = lambda number: fault if number > HEADER_READS else None
    interrupt_when_stuck(hub, "--remote")


def test_the_work_before_the_wait_is_kept(hub, small_spans):
    def interrupt(done, total):
        if done and hub.is_stuck.is_set():
            raise KeyboardInterrupt

    hub.fault = lambda number: "pause" if number > HEADER_READS + 20 else None
    with pytest.raises(KeyboardInterrupt):
        hf2gguf(REPO, hub.folder.parent / "from-hub.gguf", remote=True, model_name="Tiny", progress=interrupt)
    hub.fault = lambda number: None
    done, path = from_hub(hub, "--remote")
    assert "resuming" in done.stderr
    assert path.read_bytes() == convert(hub.folder).read_bytes()


def test_a_download_keeps_its_finished_files(hub):
    hub.fault = lambda number: "stall in body" if number > 2 else None
    interrupt_when_stuck(hub)
    hub.served = 0
    assert from_hub(hub)[0].returncode == 0
    assert hub.served <= hub.shards()[2].stat().st_size

"""Whatever is wrong with a file, each of our parsers gives a result or our own error."""

import copy
import json
import os
import shutil
from contextlib import contextmanager, suppress

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from convert import InputError, fileio, hf2gguf
from convert.plan.fingerprint import Fingerprint
from convert.write.journal import Journal, Progress
from fixtures.edit import editing_json, load_tensors, save_tensors
from fixtures.quantised import block_fp8, int4, quantise_checkpoint

quick = settings(
    max_examples=120, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

SCALARS = st.one_of(
    st.sampled_from(
        [None, True, 0, 1, -1, 2, 2**31, 2**64, 10**400, 1e-300, "", "yarn", "F8_E4M3", "I32", "\ud800", "a\0"]
    ),
    st.floats(),
    st.text(max_size=5),
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@st.composite
def damaged_bytes(draw, data):
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=6)) + data[start + draw(st.sampled_from([0, 1, 5, len(data)])) :]


@st.composite
def damaged_json(draw, document):
    """One value anywhere replaced or removed, or the text itself damaged."""
    if draw(st.integers(0, 4)) == 0:
        return draw(damaged_bytes(json.dumps(document).encode()))
    holder = document = copy.deepcopy(document)
    while True:
        key = draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (holder[key] and isinstance(holder[key], dict | list) and draw(st.integers(0, 4))):
            break
        holder = holder[key]
    if draw(st.integers(0, 4)):
        holder[key] = draw(VALUES)
    else:
        del holder[key]
    return json.dumps(document).encode()


@pytest.fixture(scope="module")
def folder(published, tmp_path_factory):
    """Sharded, with FP8 attention and int4 experts, and a config as transformers saves it."""
    root = tmp_path_factory.mktemp("damaged")
    source = shutil.copytree(published("deepseek-v3", torch.bfloat16), root / "source")
    with editing_json(source / "config.json") as config:
        config |= {"rms_norm_eps": 1e-6, "partial_rotary_factor": 1.0, "mlp_layer_types": ["dense", "sparse", "sparse"]}

    def scheme_of(name):
        return None if "_proj" not in name else int4() if ".experts.1." in name else block_fp8()

    quantise_checkpoint(
        source, root / "model", root / "twin", scheme_of, int4().config | {"weight_block_size": [128, 128]}
    )
    save_tensors(root / "model", load_tensors(root / "model"), shards=2)
    assert hf2gguf(root / "model", dry_run=True).tensors
    return root / "model"


@contextmanager
def replaced(path, data):
    original = path.read_bytes()
    path.write_bytes(data)
    try:
        yield
    finally:
        path.write_bytes(original)


def plan_or_refuse(path, data):
    with replaced(path, data), suppress(InputError):
        assert hf2gguf(path.parent, dry_run=True).size > 0


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors.index.json"])
@quick
@given(st.data())
def test_a_damaged_json_file_plans_or_is_refused(folder, name, data):
    plan_or_refuse(folder / name, data.draw(damaged_json(json.loads((folder / name).read_text()))))


@quick
@given(st.data())
def test_a_damaged_safetensors_header_plans_or_is_refused(folder, data):
    path = folder / "model-00001-of-00002.safetensors"
    contents = path.read_bytes()
    end = 8 + int.from_bytes(contents[:8], "little")
    header = data.draw(damaged_json(json.loads(contents[8:end])))
    length = data.draw(st.sampled_from([len(header)] * 5 + [0, 1, len(header) + 1, 2**63]))
    plan_or_refuse(path, length.to_bytes(8, "little") + header + contents[end:])


@quick
@given(st.data())
def test_the_journal_never_claims_what_was_not_recorded(tmp_path, data):
    records = [Progress(), Progress(1000), Progress(23456, warning="rounded"), Progress(99999, complete=True)]
    with fileio.opened(tmp_path / "journal", os.O_RDWR | os.O_CREAT | os.O_TRUNC) as descriptor:
        journal = Journal(descriptor, Fingerprint("plan", "stamps"))
        for record in records:
            journal.record(record)
        assert journal.read().progress == records[-1]
        (tmp_path / "journal").write_bytes(data.draw(damaged_bytes((tmp_path / "journal").read_bytes())))
        found = journal.read()
        assert found is None or found.progress in records

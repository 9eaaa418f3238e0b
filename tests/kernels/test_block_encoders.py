"""The types of under 8 bits against ggml's encoders, both as ggml decodes them."""

import sys

import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from safetensors import safe_open

from convert.arrays import Scratch
from convert.errors import UnwritableValueError
from convert.kernels.encode import encode
from convert.tensor_types import Q2_0
from tests.support.command import ENVIRONMENT
from tests.support.quantising import ggml_decode, ggml_encode, random_importance, squared_error
from tests.support.real import GRANITE, real_model
from tests.support.waiting import run_program

GATE = 1.005
# The largest magnitude that each type's F16 numbers reach with either sign, in units of F16's own.
REACH = {"Q4_0": 8, "Q4_1": 1, "Q5_0": 16, "Q5_1": 1, "Q2_K": 15, "Q3_K": 128, "Q4_K": 63, "Q5_K": 63, "Q6_K": 4096}
CODEBOOKS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
REACH |= {"IQ4_NL": 127, "IQ4_XS": 127 * 32, **dict.fromkeys(CODEBOOKS, 1)}
each_type = pytest.mark.parametrize("type_", [Type[name] for name in REACH], ids=REACH)
with_and_without_imatrix = pytest.mark.parametrize("has_imatrix", [False, True], ids=["plain", "imatrix"])


def awkward_blocks(seed=0):
    rng, shape = np.random.default_rng(seed), (33, 512)
    noise, chance = rng.standard_normal(shape), rng.random(shape)
    by_group = noise[:, :16].repeat(32, axis=1)
    blocks = {
        "zeros": np.zeros(shape),
        **{f"constant {value}": np.full(shape, value) for value in (1, 0.37, -0.013, -2)},
        "constant blocks": noise[:, :2].repeat(256, axis=1),
        "constant groups": by_group,
        "nearly constant": 5 + 0.01 * noise,
        "nearly constant and negative": -5 + 0.01 * noise,
        **{f"outliers of {size}": 0.02 * noise * np.where(chance < 0.005, size, 1) for size in (30, 1000, 1e5)},
        "heavy tails": 0.01 * rng.standard_cauchy(shape),
        "one value a block": noise * (np.arange(512) % 256 == 7),
        "sparse": noise * (chance < 0.05),
        **{f"noise of {size}": size * noise for size in (3000, 1e-4, 1e-6, 1e-7, 1e-8, 1e-20, 1e-40)},
        "groups of all sizes": noise * 1e-4 ** chance[:, :16].repeat(32, axis=1),
        "positive": np.abs(noise),
        "negative": -np.abs(noise),
        "uniform": chance - 0.5,
        "signs": np.sign(noise),
        "ternary": 0.03 * rng.integers(-1, 2, shape),
        "once 4-bit": rng.integers(-8, 8, shape) * np.abs(by_group),
    }
    return {name: rows.astype(np.float32) for name, rows in blocks.items()}


def decoded(data, type_, shape):
    return ggml_decode(data, type_, shape)


def assert_no_worse_than_ggml(matrices, type_, has_imatrix, first_seed=0):
    for seed, (name, rows) in enumerate(matrices.items(), first_seed):
        importance = random_importance(rows.shape[1], seed) if has_imatrix else None
        ours, theirs = (
            squared_error(decoded(data, type_, rows.shape), rows, importance)
            for data in (encode(rows, type_, Scratch(), importance), ggml_encode(rows, type_, importance))
        )
        assert ours <= GATE * theirs, name


@pytest.fixture(scope="module")
def granite_rows():
    """The first rows of the embedding, and of every matrix in the first, a middle and the last layer."""
    with safe_open(real_model(GRANITE) / "model.safetensors", "pt") as file:
        parts = ("embed", "layers.0.", "layers.11.", "layers.23.")
        slices = {name: file.get_slice(name) for name in list(file.keys()) if any(part in name for part in parts)}
        return {
            name: (each[3, :64] if len(each.get_shape()) == 3 else each[:64]).float().numpy()
            for name, each in slices.items()
            if len(each.get_shape()) > 1
        }


@each_type
@with_and_without_imatrix
def test_error_on_granite_is_no_worse_than_ggmls(type_, has_imatrix, granite_rows):
    assert_no_worse_than_ggml(granite_rows, type_, has_imatrix)


@each_type
@with_and_without_imatrix
def test_error_on_awkward_blocks_is_no_worse_than_ggmls(type_, has_imatrix):
    assert_no_worse_than_ggml(awkward_blocks(), type_, has_imatrix)


@pytest.mark.parametrize("name", ["Q4_1", "Q5_0", "Q5_1", "Q3_K", "IQ4_NL"])
def test_error_where_the_luck_of_f16_decides(name):
    kinds = ("ternary", "heavy tails", "one value a block", "noise of 1e-08", "outliers of 1000")
    for seed in range(12):
        for number, (kind, rows) in enumerate(awkward_blocks(seed).items()):
            if kind in kinds:
                assert_no_worse_than_ggml({f"{kind} {seed}": rows}, Type[name], True, 100 * seed + number)


@pytest.mark.parametrize("name", [*CODEBOOKS, "IQ4_NL", "IQ4_XS"])
def test_ggml_decodes_what_was_meant(name):
    """Values that the type holds exactly come back. A misplaced bit of any field would lose some."""
    rows = np.random.default_rng(0).standard_normal((64, 512), np.float32)
    once = decoded(encode(rows, Type[name], Scratch()), Type[name], rows.shape)
    twice = decoded(encode(once, Type[name], Scratch()), Type[name], rows.shape)
    assert np.mean(once == twice) > 0.5
    assert squared_error(twice, once) < 0.1 * squared_error(once, rows)


@each_type
def test_importance_of_zero_or_of_any_size(type_):
    rows = np.random.default_rng(0).standard_normal((32, 512), np.float32)
    plain = squared_error(decoded(ggml_encode(rows, type_), type_, rows.shape)[:, :256], rows[:, :256])
    for size in (1e-30, 1, 1e30):
        importance = np.repeat(np.float32([0, size]), 256)
        found = decoded(encode(rows, type_, Scratch(), importance), type_, rows.shape)
        assert squared_error(found[:, :256], rows[:, :256]) <= GATE * plain


@each_type
@with_and_without_imatrix
def test_a_row_does_not_depend_on_its_neighbours(type_, has_imatrix):
    columns = 512 if GGML_QUANT_SIZES[type_][0] == 256 else 96
    rows = np.stack([each[0, :columns] for each in awkward_blocks().values()] * 2)
    importance = random_importance(columns) if has_imatrix else None
    alone = b"".join(encode(row[None].copy(), type_, Scratch(), importance).tobytes() for row in rows)
    assert encode(rows, type_, Scratch(), importance).tobytes() == alone


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float16, torch.int16), (torch.bfloat16, torch.uint16)])
@pytest.mark.parametrize("type_", [Type.Q4_K, Type.IQ4_XS, Type.IQ2_S, Type.MXFP4])
def test_16_bit_sources_encode_as_their_f32_values(type_, dtype, bits):
    rows = torch.from_numpy(awkward_blocks()["uniform"]).to(dtype)
    expected = encode(rows.float().numpy(), type_, Scratch())
    assert encode(rows.view(bits).numpy(), type_, Scratch()).tobytes() == expected.tobytes()


@pytest.mark.parametrize(("name", "reach"), REACH.items())
def test_what_a_type_cannot_hold_is_refused(name, reach):
    rows = np.random.default_rng(0).uniform(-1, 1, (3, 256)).astype(np.float32) * (65500 * reach)
    found = decoded(encode(rows, Type[name], Scratch()), Type[name], rows.shape)
    share = 0.25 if name.startswith(("IQ1", "IQ2")) else 0.1
    assert squared_error(found, rows) < share * squared_error(0 * rows, rows)
    for value, words in ((np.nan, "NaN"), (np.inf, "infinity"), (-65600 * reach, f"overflows {name}")):
        rows[2, 255] = value
        with pytest.raises(UnwritableValueError, match=words):
            encode(rows, Type[name], Scratch())


def test_a_cpu_without_wide_vectors(tmp_path):
    program = f"""
import sys
import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from convert.arrays import Scratch
from convert.kernels.encode import encode
rows = np.load(sys.argv[1])
np.savez(sys.argv[2], **{{name: encode(rows, Type[name], Scratch()) for name in {list(REACH)}}})
"""
    rows = awkward_blocks()["heavy tails"]
    np.save(tmp_path / "rows.npy", rows)
    environment = ENVIRONMENT | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", program, tmp_path / "rows.npy", tmp_path / "out.npz"]
    done = run_program(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name, data in np.load(tmp_path / "out.npz").items():
        both = (data, ggml_encode(rows, Type[name]))
        ours, theirs = (squared_error(decoded(each, Type[name], rows.shape), rows) for each in both)
        assert ours <= GATE * theirs, name


@with_and_without_imatrix
def test_q2_0_uses_its_fourth_level_and_comes_near_the_best_scale(has_imatrix):
    rows = (0.02 * np.random.default_rng(0).standard_t(10, (50, 192))).astype(np.float32)
    importance = random_importance(192) if has_imatrix else None
    blocks, shares = rows.reshape(50, 3, 64), (importance.reshape(3, 64) if has_imatrix else 1)
    scales = np.linspace(-0.08, 0.08, 400)[:, None, None, None]
    best = (
        (np.square(np.clip(np.round(blocks / scales), -1, 2) * scales - blocks) * shares).sum(axis=3).min(axis=0).sum()
    )

    ours, theirs = (
        squared_error(ggml_decode(each, Q2_0, rows.shape), rows, importance)
        for each in (encode(rows, Q2_0, Scratch(), importance), ggml_encode(rows, Q2_0))
    )

    assert ours < min(1.1 * best, 0.4 * theirs)

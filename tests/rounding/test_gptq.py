"""The algorithm by itself: against the textbook's GPTQ, and for every type as ggml decodes it."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from convert.arrays import Scratch
from convert.kernels.encode import encode
from convert.layerwise.rounding.covariance import Covariance, InputStatistics
from convert.layerwise.rounding.directions import costly_directions, row_blocks, row_gain
from convert.layerwise.rounding.fit import Fit
from convert.layerwise.rounding.gptq import round_rows, slabs_of
from convert.tensor_types import ENCODABLE, Q2_0, bits_per_weight, block_size
from tests.support.quantising import ggml_decode

SMALL_TYPES = [each for each in ENCODABLE if bits_per_weight(each) < 8]
each_type = pytest.mark.parametrize("type_", SMALL_TYPES, ids=lambda each: each.name)


def inputs(tokens, columns, seed=0, basis=0):
    """A few directions are strong, and the columns differ in size."""
    rng = np.random.default_rng(basis)
    mixing = np.linalg.qr(rng.standard_normal((columns, columns)))[0] * np.exp(0.3 * rng.standard_normal(columns))
    return (
        np.random.default_rng(seed + 100).standard_normal((tokens, columns))
        * np.arange(1, columns + 1) ** -0.5
        @ mixing
    )


def weights(rows, columns):
    return (0.02 * np.random.default_rng(1).standard_t(10, (rows, columns))).astype(np.float32)


def hessian_of(tokens):
    return tokens.T @ tokens + 0.05 * np.diag(np.square(tokens).sum(axis=0))


def with_feedback(rows, hessian, type_):
    return round_rows(torch.from_numpy(rows), slabs_of(torch.tensor(hessian).float()), type_, Scratch())


def fit_of(tokens, **kind):
    covariance = Covariance(tokens.shape[1], len(tokens))
    for batch in torch.tensor(tokens).float().split(700):
        covariance.add(batch[None])
    return Fit.of(InputStatistics(covariance, **kind))


def output_error(encoded, type_, rows, tokens):
    return np.square(tokens @ (ggml_decode(encoded, type_, rows.shape) - rows).T).sum()


def plainly(rows, type_, tokens):
    return encode(rows, type_, Scratch(), np.square(tokens).mean(axis=0).astype(np.float32))


def textbook_order(columns, variances, sizes=(256, 64, 32, 16, 8, 1)):
    if not sizes:
        return columns
    groups = [columns[start : start + sizes[0]] for start in range(0, len(columns), sizes[0])]
    groups.sort(key=lambda group: -variances[group].sum())
    return [column for group in groups for column in textbook_order(group, variances, sizes[1:])]


def textbook_gptq(rows, hessian, scales, lowest, highest):
    """Round a column, let all others make up for it as well as they can, and strike it from the inverse."""
    rows, inverse = rows.astype(np.float64), np.linalg.inv(hessian)
    rounded = np.empty_like(rows)
    for column in textbook_order(list(range(rows.shape[1])), hessian.diagonal()):
        scale = scales[:, column]
        rounded[:, column] = np.clip(np.round(rows[:, column] / scale), lowest, highest) * scale
        shares = inverse[column] / inverse[column, column]
        rows = rows - np.outer(rows[:, column] - rounded[:, column], shares)
        inverse = inverse - np.outer(inverse[:, column], shares)
    return rounded


@pytest.mark.parametrize(("type_", "lowest", "highest"), [(Type.Q4_0, -8, 7), (Type.Q5_0, -16, 15), (Q2_0, -1, 2)])
def test_at_the_same_scales_it_rounds_as_the_textbook_does(type_, lowest, highest):
    rows, hessian, block = weights(40, 576), hessian_of(inputs(2000, 576)), block_size(type_)

    encoded, _ = with_feedback(rows, hessian, type_)

    scales = encoded.reshape(len(rows), 576 // block, -1)[..., :2].copy().view(np.float16)[..., 0].repeat(block, axis=1)
    expected = textbook_gptq(rows, hessian, scales.astype(np.float64), lowest, highest)
    # A weight that lies midway may go either way in F32, and the rest of its row then differs.
    assert (ggml_decode(encoded, type_, rows.shape) == expected).all(axis=1).mean() > 0.9


@each_type
def test_every_type_gains_and_knows_its_own_errors(type_):
    columns = 512 if block_size(type_) == 256 else 320
    rows, tokens, unseen = weights(37, columns), inputs(4000, columns), inputs(1000, columns, seed=1)

    encoded, errors = with_feedback(rows, hessian_of(tokens), type_)

    np.testing.assert_allclose(ggml_decode(encoded, type_, rows.shape), rows - errors.numpy(), atol=1e-7)
    plain = output_error(plainly(rows, type_, tokens), type_, rows, unseen)
    assert output_error(encoded, type_, rows, unseen) < 0.6 * plain


@each_type
def test_with_independent_columns_it_is_as_good_as_plain_rounding(type_):
    rows, tokens = weights(64, 512), np.diag(np.exp(0.5 * np.random.default_rng(0).standard_normal(512)))
    encoded, _ = with_feedback(rows, tokens.T @ tokens, type_)
    assert output_error(encoded, type_, rows, tokens) < 1.06 * output_error(
        plainly(rows, type_, tokens), type_, rows, tokens
    )


@each_type
def test_awkward_rows_stay_finite_and_zeros_stay_zero(type_):
    rows = weights(6, 256) * np.array([0, 1e-30, 1e-6, 1, 1e4, 1], np.float32)[:, None]
    rows[5] = np.arange(256) == 7
    decoded = ggml_decode(with_feedback(rows, hessian_of(inputs(500, 256)), type_)[0], type_, rows.shape)
    assert np.isfinite(decoded).all()
    assert not decoded[0].any()


@pytest.mark.parametrize("tokens", [128, 256, 4000])
@pytest.mark.parametrize("are_related", [False, True])
def test_little_text_leans_back_towards_plain_rounding(tokens, are_related):
    rows, both = weights(64, 256), inputs(tokens + 2000, 256)
    if not are_related:
        both = np.random.default_rng(0).standard_normal(both.shape)
    seen, unseen = both[:tokens], both[tokens:]
    plain = plainly(rows, Type.Q4_K, seen)

    encoded, _ = fit_of(seen).rounded(rows, Type.Q4_K, np.square(seen).mean(axis=0).astype(np.float32), Scratch())

    errors = [output_error(each, Type.Q4_K, rows, unseen) for each in (plain if encoded is None else encoded, plain)]
    assert errors[0] <= errors[1] * (0.9 if are_related and tokens >= 256 else 1.02)


def test_a_handful_of_tokens_gives_no_fit():
    assert fit_of(inputs(100, 256)) is None


def test_feedback_that_the_held_out_tokens_speak_against_is_dropped():
    rows, fit = weights(64, 256), fit_of(inputs(4000, 256))
    assert fit.rounded(rows, Type.Q4_K, None, Scratch())[0] is not None

    misled = fit._replace(held_out=torch.tensor(inputs(256, 256, basis=1)).float())
    encoded, errors = misled.rounded(rows, Type.Q4_K, None, Scratch())

    assert (encoded, errors.feedback) == (None, errors.nearest)


def test_the_reported_errors_are_those_of_tokens_that_the_fit_never_saw():
    rows, tokens = weights(32, 256), inputs(640, 256)
    is_held_out = np.arange(640) // 5 % 16 == 15
    others = np.where(is_held_out[:, None], inputs(640, 256, seed=1), tokens)

    (encoded, errors), (same, _) = (fit_of(each).rounded(rows, Type.Q3_K, None, Scratch()) for each in (tokens, others))

    assert (encoded == same).all()
    assert errors.feedback == pytest.approx(output_error(encoded, Type.Q3_K, rows, tokens[is_held_out]), rel=1e-3)
    plain = encode(rows, Type.Q3_K, Scratch())
    assert errors.nearest == pytest.approx(output_error(plain, Type.Q3_K, rows, tokens[is_held_out]), rel=1e-3)


def test_an_expert_is_not_judged_on_tokens_that_its_layers_prior_has_seen():
    """With independent columns there is nothing to gain, but on its own tokens a fit would seem to."""
    tokens, chosen = torch.randn(1, 512, 1024, generator=torch.Generator().manual_seed(0)), np.arange(0, 512, 3)
    prior, own = Covariance(1024, 512), Covariance(1024, 512)
    prior.add(tokens)
    prior.fold()
    own.add(tokens[:, chosen], chosen)

    _, errors = Fit.of(InputStatistics(own, prior, is_expert=True)).rounded(
        weights(32, 1024), Type.Q4_0, None, Scratch(), (), 0
    )

    assert errors.feedback > 0.95 * errors.nearest


def test_a_very_long_text_is_thinned_evenly_and_still_judged():
    covariance = Covariance(32, 2**18)
    for _ in range(2**9):
        covariance.add(torch.eye(512)[None, :, :32])  # so each column counts the tokens at one place of a chunk

    covariance.fold()

    assert 2048 * 0.9 < covariance.count < 2048 * 1.1
    assert set(covariance.sums[0][0].diagonal().tolist()) <= {4, 5}
    assert len(InputStatistics(covariance).held_out()) == 256


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_inputs_of_no_use_give_plain_rounding(value):
    fit = fit_of(np.full((500, 256), value))
    assert fit is None or fit.rounded(weights(8, 256), Type.Q4_K, None, Scratch())[0] is None


def test_weights_that_overflow_are_left_to_plain_rounding():
    assert fit_of(inputs(500, 256)).rounded(weights(8, 256) * 1e12, Type.Q4_K, None, Scratch())[0] is None


def test_a_wide_matrix_goes_by_bands(monkeypatch):
    monkeypatch.setattr("convert.layerwise.rounding.covariance.WIDEST_BAND", 512)
    rows, tokens = weights(16, 800), inputs(3000, 800)
    fit = fit_of(tokens)

    encoded, _ = fit.rounded(rows, Type.Q4_0, None, Scratch())

    assert [len(slabs) for slabs in fit.bands] == [2, 2]
    plain = output_error(plainly(rows, Type.Q4_0, tokens), Type.Q4_0, rows, tokens)
    assert output_error(encoded, Type.Q4_0, rows, tokens) < 0.65 * plain


# Feedback between rows


def test_rows_steer_their_errors_out_of_costly_directions_as_far_as_predicted():
    rows, tokens = weights(512, 256), inputs(4000, 256)
    directions = np.random.default_rng(2).standard_normal((512, 8)) * 0.4
    fit, blocks = fit_of(tokens), row_blocks(torch.tensor(directions).float())

    def cost(*steering):
        encoded, _ = fit.rounded(rows, Type.Q4_K, None, Scratch(), *steering)
        errors = tokens @ (ggml_decode(encoded, Type.Q4_K, rows.shape) - rows).T
        return np.square(errors).sum() + np.square(errors @ directions).sum()

    assert row_gain(blocks) < 0.6
    assert cost(blocks, row_gain(blocks)) / cost() == pytest.approx(row_gain(blocks), rel=0.1)


def test_costly_directions_are_found_and_noise_is_not():
    rng = np.random.default_rng(0)
    planted, noise = np.linalg.qr(rng.standard_normal((128, 3)))[0], rng.standard_normal((2000, 128))
    gradients = noise + 6 * rng.standard_normal((2000, 3)) @ planted.T
    gradients[::500] *= 4000  # attention sinks

    found, of_noise = (costly_directions(torch.tensor(each)) for each in (gradients, noise))

    assert np.square(planted.T @ found.numpy()).sum() > 0.9 * np.square(found.numpy()).sum() > 30
    assert not of_noise.numel() or row_gain(row_blocks(of_noise)) > 0.99

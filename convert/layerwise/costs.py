"""What a run through the layers will cost, said before it starts."""

from collections.abc import Iterable
from math import prod

import torch

from arch.base.output import Role
from convert.layerwise.model import HEAD, OUTSIDE, LayerwiseModel
from convert.layerwise.passes import Pass
from convert.sources.hub.spool import SPAN_BYTES
from convert.units import format_size

# Rough rates, from the machines of docs/benchmarks.md. BF16 doubles that of a CPU.
_FLOPS_OF_A_THREAD, _FLOPS_OF_AN_ACCELERATOR = 4e10, 6e13
_BYTES_FROM_DISK, _BYTES_FROM_THE_HUB = 2e9, 1e8  # in a second
_ROUNDED_BY_A_THREAD = 6e7  # weights in a second
_ROUNDING_PASSES = 2
_SAMPLED_BYTES = 2**26  # about what choosing types fetches
_SPANS_BESIDE_LAYERS = 16  # that the writer holds of a remote checkpoint


def describe_costs(passes: list[Pass], scratch_size: int, output_size: int | None, more_traffic: int = 0) -> str:
    """`output_size` is None if no model is written afterwards, and 0 if its size is not known."""
    model, tokens = passes[0].model, passes[0].chunks.size
    traffic = _traffic(model, passes, is_converted=output_size is not None) + more_traffic
    threads = torch.get_num_threads()
    where = f"{threads} thread{'s' * (threads > 1)}" if model.device.is_cpu else str(model.device.place)
    activities = " and ".join(each.activity for each in passes)
    text = (
        f"{activities} on {tokens:,} tokens takes roughly {_duration(_seconds(model, passes, traffic))} on {where}, "
        f"and {format_size(scratch_size)} of scratch space"
    )
    if traffic:
        disk = max(scratch_size + model.fetching_size, _disk_to_convert(model, scratch_size, output_size))
        extent = "beside the GGUF files" if output_size == 0 else "in all"
        text += (
            f"; the run fetches about {format_size(traffic)}, and needs at most {format_size(disk)} of disk {extent}"
        )
    if model.device.is_cpu and torch.cuda.is_available():
        text += "; --device auto would use the GPU"
    return text


def describe_rounding(run: Pass) -> str:
    """It runs the layers once more, takes each input's covariance, and feeds about half a row into each weight."""
    model, threads = run.model, torch.get_num_threads()
    weight_count = sum(prod(output.repacker.shape) for output in model.runnable.model.outputs)
    feeding = 2 * weight_count * model.runnable.family.config.hidden_size
    seconds = _ROUNDING_PASSES * _seconds(model, [run], traffic=0) + weight_count / (threads * _ROUNDED_BY_A_THREAD)
    seconds += feeding / (_FLOPS_OF_A_THREAD * threads if model.device.is_cpu else _FLOPS_OF_AN_ACCELERATOR)
    return (
        f"rounding with error feedback takes roughly {_duration(seconds)}, and {format_size(run.scratch_size)} of "
        "scratch space; --rounding nearest does without"
    )


def remote_size(model: LayerwiseModel, layers: Iterable[int]) -> int:
    return sum(tensor.size for layer in layers for tensor in model.remote_tensors[layer])


def _traffic(model: LayerwiseModel, passes: list[Pass], *, is_converted: bool) -> int:
    """The bytes that are fetched of a remote checkpoint."""
    of_layers = remote_size(model, range(model.layer_count))
    whole = remote_size(model, [OUTSIDE]) + of_layers
    goes_back = any(each.goes_back for each in passes)
    traffic = whole  # all passes share the way forwards
    if any(each.ends_with_head for each in passes):
        traffic += remote_size(model, [HEAD])
    if goes_back:
        traffic += of_layers
    if is_converted:
        traffic += whole
    if goes_back and is_converted:
        traffic += min(whole, _SAMPLED_BYTES)
    return traffic


def _disk_to_convert(model: LayerwiseModel, scratch_size: int, output_size: int | None) -> int:
    """The matrix lies there too, which is less than the scratch space was."""
    if output_size is None:
        return 0
    whole = remote_size(model, [OUTSIDE, *range(model.layer_count)])
    return output_size + scratch_size + min(whole, model.fetching_size + _SPANS_BESIDE_LAYERS * SPAN_BYTES)


def _active_weights(model: LayerwiseModel) -> float:
    """Those of the layers that one token is multiplied by."""
    keys = model.runnable.model.own_keys
    share_of_experts = 1
    if model.experts:
        used = keys.get("expert_used_count", 1)
        share_of_experts = (used if isinstance(used, int) else max(used)) / keys["expert_count"]
    active = 0.0
    for output in model.runnable.model.outputs:
        if output.name.startswith("blk.") and output.role is not Role.EMBEDDING:
            is_routed = output.role in (Role.EXPERT, Role.EXPERT_DOWN)
            active += prod(output.repacker.shape) * (share_of_experts if is_routed else 1)
    return active


def _seconds(model: LayerwiseModel, passes: list[Pass], traffic: int) -> float:
    """Computing, reading and fetching overlap, so the slowest decides."""
    active = _active_weights(model)
    flops = 0.0
    for each in passes:
        of_attention = model.call_count * each.chunks.shape[1] * model.runnable.family.config.hidden_size
        flops += 2 * (active + of_attention) * each.work
    of_cpu = _FLOPS_OF_A_THREAD * torch.get_num_threads() * (2 if model.dtype == torch.bfloat16 else 1)
    readings = sum(1 + each.goes_back for each in passes)
    reading = readings * sum(file.size for file in model.runnable.origin.files) / _BYTES_FROM_DISK
    computing = flops / (of_cpu if model.device.is_cpu else _FLOPS_OF_AN_ACCELERATOR)
    return max(computing, reading, traffic / _BYTES_FROM_THE_HUB)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return "a minute or less"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.0f} hours"

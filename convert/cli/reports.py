"""Each command's result as text on standard output."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from difflib import unified_diff
from typing import TYPE_CHECKING, Any

from convert.checks.grades import GRADES, explanation
from convert.cli.console import print_table, printable, printable_command, printable_lines, require_output
from convert.containers.imatrix import FEW_TOKENS
from convert.plan.placement import Placement, shortfall
from convert.plan.rounding import LayerError
from convert.result import Result, TensorInfo, Written, bits_per_weight
from convert.units import format_size

if TYPE_CHECKING:  # importing them would load every job
    from convert import Calibration, Edit, Evaluation, KeyChange, ModelInfo, Quality, Release, Verification
    from convert.jobs.info import Fit
    from convert.jobs.release import ReleaseType

_CHARACTERS_SHOWN = 100
_LINES_SHOWN = 40
_LINES_COMPARED = 2000  # comparing takes quadratic time
_DETAILS_SHOWN = 200
_NEXT_DETAIL = "\n" + " " * 25  # below the first


def print_result(result: Result, seconds: float, *, verbose: bool) -> None:
    if result.dry_run and verbose:
        print_table([_tensor_row(tensor) for tensor in result.tensors])
    elif result.dry_run or result.tensor_type_file:
        _print_kinds(result.tensors)
    if result.layer_errors:
        print_table([("error of outputs", "nearest", "feedback"), *map(_error_row, result.layer_errors)])
    if result.placement:
        _print_placement(result.placement)
    _print_summary(result, seconds)
    _print_command(result.run_command)
    if result.dry_run:
        require_output()


def _print_command(command: str | None) -> None:
    if command:
        print(f"Run it with:\n  {printable_command(command)}")


def _print_placement(placement: Placement) -> None:
    labels = {
        "weights": "weights that every token uses",
        "experts": "routed experts",
        "cache": f"cache for {placement.context:,} tokens",
        "state": "recurrent state",
        "checkpoints": "the server's checkpoints",
        "compute_buffer": "compute buffer",
        "projector": "projector",
        "reserve": "reserve",
        "free": "free",
        "size": "in all",
    }
    rows = [["", *(each.name for each in placement.memories)]]
    for field, label in labels.items():
        if any(sizes := [getattr(each, field) for each in placement.memories]):
            rows.append([label, *(_signed_size(size) if size else "" for size in sizes)])
    print_table(rows, right_aligned=True)
    if placement.on_disk:
        print(f"A lookup table of {format_size(placement.on_disk)} stays on the disk, which should be an SSD.")


def _signed_size(size: int) -> str:
    return f"-{format_size(-size)}" if size < 0 else format_size(size)


def _error_row(error: LayerError) -> tuple[str, ...]:
    return (
        "output head" if error.layer is None else f"layer {error.layer}",
        f"{error.nearest:7.2%}",
        f"{error.feedback:8.2%}",
    )


def _tensor_row(tensor: TensorInfo) -> tuple[str, ...]:
    layout, bits = f"{tensor.type:7} {_shape(tensor):>22}", f"{bits_per_weight([tensor]):5.2f} bpw"
    return tensor.name, layout, bits, f"{format_size(tensor.size):>10}"


def _print_kinds(tensors: Sequence[TensorInfo]) -> None:
    """A kind is the same tensor of every layer."""
    kinds: dict[str, list[TensorInfo]] = {}
    for tensor in tensors:
        kinds.setdefault(re.sub(r"\bblk\.\d+\.", "blk.*.", tensor.name), []).append(tensor)
    rows = []
    for kind, members in kinds.items():
        size = format_size(sum(tensor.size for tensor in members))
        rows.append((kind, f"{bits_per_weight(members):5.2f} bpw", f"{size:>10}", _type_counts(members)))
    print_table(rows)


def _print_summary(result: Result, seconds: float) -> None:
    for path in filter(None, (*result.paths, result.modelfile, result.imatrix, result.tensor_type_file)):
        print(f"{'would write' if result.dry_run else 'wrote'} {printable(path)}")
    types = _type_counts(result.tensors) or "no"
    facts = [printable(result.architecture), f"{types} tensors", f"{format_size(result.size)} ({result.size:,} bytes)"]
    if result.tensors:
        facts.append(f"{result.bits_per_weight:.2f} bits per weight")
    if not result.dry_run:
        facts.append(f"{seconds:.1f} s")
    if result.warnings:
        facts.append(f"{len(result.warnings)} warning{'s' * (len(result.warnings) > 1)} above")
    print("; ".join(facts))


def _type_counts(tensors: Sequence[TensorInfo]) -> str:
    return ", ".join(f"{count} {type_}" for type_, count in Counter(each.type for each in tensors).most_common())


def _shape(tensor: TensorInfo) -> str:
    return " x ".join(map(str, tensor.shape))


def print_written(result: Result | Written) -> None:
    for path in result.paths:
        print(f"wrote {printable(path)}")
    print(f"{format_size(result.size)} in all")
    _print_command(result.run_command if isinstance(result, Result) else None)


def print_adapter_plan(result: Result) -> None:
    print_table([(tensor.name, f"{tensor.type:5} {_shape(tensor)}") for tensor in result.tensors])
    print(f"would write {printable(result.paths[0])}\n{format_size(result.size)} in all")
    require_output()


def print_edit(result: "Edit") -> None:
    for change in result.changes:
        print(*map(printable, _change_lines(change)), sep="\n")
    for path in result.paths:
        print(f"{'would write' if result.dry_run else 'wrote'} {printable(path)}")
    if not result.paths:
        print(f"nothing changes, so {printable(result.path)} is left as it is")
    if result.dry_run:
        require_output()


def _change_lines(change: "KeyChange") -> list[str]:
    old, new = _shown(change.old), _shown(change.new)
    if change.old_type is None:
        return [f"added {change.key}: {new} ({change.new_type})"]
    if change.new_type is None:
        return [f"removed {change.key}: {old}"]
    if change.old_type != change.new_type:
        return [f"changed {change.key}: {old} ({change.old_type}) -> {new} ({change.new_type})"]
    if change.new_type != "STRING" or max(len(change.old), len(change.new)) < _CHARACTERS_SHOWN:
        return [f"changed {change.key}: {old} -> {new}"]
    before, after = (text.split("\n")[:_LINES_COMPARED] for text in (change.old, change.new))
    differences = [f"  {line}" for line in unified_diff(before, after, n=0, lineterm="")][2:]
    if len(differences) > _LINES_SHOWN:
        differences[_LINES_SHOWN:] = [f"  and {len(differences) - _LINES_SHOWN} more lines; --json has both texts"]
    return [f"changed {change.key}:", *differences]


def _shown(value: Any) -> str:
    text = f"{value:.7g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}... ({len(text):,} characters)"


def print_calibration(result: "Calibration") -> None:
    facts = [f"{result.entries:,} entries", f"{result.tokens:,} tokens in {result.chunks:,} chunks"]
    if result.experts:
        covered = result.experts - len(result.rare_experts)
        facts.append(f"{covered:,} of {result.experts:,} experts saw at least {FEW_TOKENS} tokens")
    print(f"wrote {printable(result.path)}\n{'; '.join(facts)}")


def print_evaluation(result: "Evaluation") -> None:
    names = [each.path.name for each in result.files]
    by_name = {each.path.name if names.count(each.path.name) == 1 else str(each.path): each for each in result.files}
    _print_qualities(by_name, f"{result.source_perplexity:.3f} ± {result.source_perplexity_error:.3f}")
    print(f"{result.scored_tokens:,} tokens scored in {result.chunks:,} chunks; ± is one standard error")
    if result.plot:
        print(f"wrote {printable(result.plot)}")
    require_output()


def _print_qualities(by_name: Mapping[str, "Quality"], source_perplexity: str) -> None:
    rows: list[tuple[str, ...]] = [
        ("file", "size", "bits/weight", "mean KL", "99th percentile KL", "top-1 agreement", "perplexity", "grade"),
        ("source", *[""] * 5, source_perplexity, ""),
    ]
    for name, each in by_name.items():
        rows.append(
            (
                name,
                format_size(each.size),
                f"{each.bits_per_weight:.2f}",
                f"{each.kl_mean:.3g} ± {each.kl_mean_error:.2g}",
                f"{each.kl_p99:.3g} ± {each.kl_p99_error:.2g}",
                f"{each.top1_agreement:.1%} ± {each.top1_agreement_error:.1%}",
                f"{each.perplexity:.3f} ± {each.perplexity_error:.3f}",
                each.grade,
            )
        )
    print_table(rows, right_aligned=True)
    found = {each.grade for each in by_name.values()}
    print(*(explanation(grade) for grade in GRADES if grade.name in found), sep="\n")


def print_verification(result: "Verification") -> None:
    for check in result.checks:
        details = list(map(printable, check.details[:_DETAILS_SHOWN]))
        if len(check.details) > _DETAILS_SHOWN:
            details.append(f"and {len(check.details) - _DETAILS_SHOWN} more, which --json lists")
        status = "FAIL" if check.status == "fail" else check.status
        print(f"{printable(check.name):18} {status}  {_NEXT_DETAIL.join(details)}".rstrip())
    for warning in result.warnings:
        print(f"warning: {printable_lines(warning)}")
    print("passed" if result.ok else "FAILED")


def print_release(result: "Release") -> None:
    for path in result.paths:
        print(f"{'wrote' if path in result.written else 'kept'} {printable(path)}")
    for each in _changed_others(result):
        print(f"wrote {printable(each.paths[0])}")
    _print_companions(result)
    if figures := {each.name.upper(): each.quality for each in (*result.types, *result.other_types) if each.quality}:
        _print_qualities(figures, f"{result.source_perplexity:.3f}")
    if not result.over_limit:
        print(f"Nothing was uploaded. To publish the release, run:\n  {printable_command(result.upload_command)}")


def print_release_plan(result: "Release") -> None:
    rows = []
    for each in (*result.types, *_changed_others(result)):
        more = f" and {len(each.paths) - 1} more" if len(each.paths) > 1 else ""
        reason = f", since {each.reason}" if each.reason else ""
        figures = f"{format_size(each.size):>10}", f"{each.bits_per_weight:5.2f} bpw"
        rows.append((f"would {each.action} {each.name.upper()}", *figures, f"{each.paths[0]}{more}{reason}"))
    print_table(rows)
    _print_companions(result)
    print(f"That needs {format_size(result.disk_needed)} of free disk space ({result.disk_needed:,} bytes).")
    require_output()


def _changed_others(result: "Release") -> list["ReleaseType"]:
    """The types that are made or edited though the run did not ask for them."""
    return [each for each in result.other_types if each.action != "keep"]


def _print_companions(result: "Release") -> None:
    for name, path in (("projector", result.projector), ("draft", result.draft), ("importance matrix", result.imatrix)):
        if path:
            print(f"with the {name} {printable(path)}")


def print_keys(keys: dict[str, Any], *, is_bare: bool) -> None:
    """A single key's text goes to a file or pipe exactly, so that a template can be mended and given to `edit`."""
    for key, value in keys.items():
        if is_bare and isinstance(value, str):
            if sys.stdout.isatty():
                print(*map(printable, value.split("\n")), sep="\n")
            else:
                print(value, end="")
        else:
            text = json.dumps(value, ensure_ascii=False)
            print(printable(text if is_bare else f"{key} = {text}"))


def print_overview(found: "ModelInfo") -> None:
    for label, text in _overview_lines(found):
        if text:
            print(f"{label:16}{printable(text)}")
    rows = []
    for kind in found.tensor_kinds:
        types = ", ".join(f"{type_} {format_size(size)}" for type_, size in kind.types.items())
        shown = types if len(kind.types) > 1 else next(iter(kind.types))
        rows.append((f"  {kind.name}", f"{kind.count:4} x", f"{format_size(kind.size):>10}", shown))
    print_table(rows)
    for note in found.notes:
        print(f"note: {printable_lines(note)}")
    if fit := found.fit:
        _print_placement(fit.placement)
        print(_verdict(fit, is_checkpoint=bool(found.output_sizes)))
        _print_command(fit.run_command)


def _verdict(fit: "Fit", *, is_checkpoint: bool) -> str:
    figures = f"{format_size(fit.size)}, at {fit.bits_per_weight:.2f} bits per weight"
    if not fit.placement.fits:
        subject = "Even the smallest file" if is_checkpoint else "The file"
        return f"{subject} does not fit: it has {figures}, and {shortfall(fit.placement)[0]}."
    if not is_checkpoint:
        return f"The file fits: it has {figures}."
    others = f" These types fit too: {', '.join(fit.outtypes)}." if fit.outtypes else ""
    return f"It fits: the best file has about {figures}.{others}"


def _overview_lines(found: "ModelInfo") -> Iterator[tuple[str, str]]:
    if found.imatrix:
        yield "Kind", "importance matrix"
        yield from ((subject.capitalize(), phrase) for subject, phrase in found.imatrix.summary().items())
        yield "Size on disk", format_size(found.model_size * 2**20)
        return
    total = sum(found.precision.values())
    yield "Architecture", f"{found.architecture} ({'supported' if found.supported else 'not supported'})"
    shape = _listed(layers=found.layers, wide=found.hidden_size, heads=found.attention_heads, tokens=found.vocab_size)
    yield "Shape", shape
    routing = {"routed": found.experts, "per_token": found.experts_per_token, "shared": found.shared_experts}
    yield "Experts", _listed(**routing, wide=found.expert_width)
    yield "MLA ranks", _listed(for_queries=found.q_lora_rank, for_keys_and_values=found.kv_lora_rank)
    parameters = _listed(in_total=found.parameters, active=found.active_parameters, more_for_MTP=found.mtp_parameters)
    yield "Parameters", parameters
    yield "Size on disk", format_size(found.model_size * 2**20) if found.model_size else ""
    yield "Precision", ", ".join(f"{name} {count / total:.1%}" for name, count in found.precision.items() if count)
    yield "Context", _listed(tokens=found.max_context_length)
    yield "KV cache", f"{format_size(found.kv_cache_per_token)} per token at F16" if found.kv_cache_per_token else ""
    yield "Stop tokens", ", ".join(f"{stop.text} ({stop.id})" for stop in found.stop_tokens)
    yield "Tensors", _listed(in_all=sum(kind.count for kind in found.tensor_kinds))
    for outtype, size in found.output_sizes.items():
        yield f"As {outtype}", format_size(size)
    yield "Smallest", f"{format_size(found.smallest_size)}, with --calibrate" if found.smallest_size else ""
    if found.expert_bytes:
        shares = (
            f"{format_size(found.expert_bytes)} of routed experts, {format_size(found.other_bytes or 0)} of the rest"
        )
        yield "Weights", shares + ", as auto" * bool(found.output_sizes)
    if projector := found.projector:
        shape = _listed(layers=projector.layers, wide=projector.hidden_size, parameters=projector.parameters)
        yield "Projector", f"{projector.type}: {shape}; for a text model that is {projector.text_hidden_size} wide"
        yield "With --mmproj", ", ".join(f"{name} {format_size(size)}" for name, size in projector.output_sizes.items())


def _listed(**counts: int | None) -> str:
    return ", ".join(f"{count:,} {label.replace('_', ' ')}" for label, count in counts.items() if count)

"""The `info` command."""

import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import convert
from convert.cli.console import print_json, printable, printable_lines, reporting, require_output
from convert.cli.options import AsJson, Keywords, with_options
from convert.specs import SourceSpec
from convert.units import format_size

if TYPE_CHECKING:
    from convert import ModelInfo


@with_options(SourceSpec, only=["revision"])
def info(
    options: Keywords,
    source: Annotated[str, Argument(help="A checkpoint's folder, a Hub id, a GGUF file or an importance matrix.")],
    key: Annotated[
        list[str] | None,
        Option(
            "--key", metavar="KEY", help="Print only this key of a GGUF file, in full; * is a wildcard. Repeatable."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what a model is, without reading its weights."""
    with reporting():
        found = convert.model_info(source, key=key or (), **options)
    if as_json:
        print_json(found)
        return
    if key:
        _print_keys(found.keys, is_bare=list(found.keys) == key and len(key) == 1)
    else:
        _print_overview(found)
    require_output()


def _print_keys(keys: dict[str, Any], *, is_bare: bool) -> None:
    """A single key's text goes to a file or pipe exactly, so that a template can be mended and given to `edit`."""
    for key, value in keys.items():
        if is_bare and isinstance(value, str):
            is_exact = not sys.stdout.isatty()
            if is_exact:
                print(value, end="")
            else:
                print("\n".join(map(printable, value.split("\n"))))
        else:
            text = json.dumps(value, ensure_ascii=False)
            print(printable(text if is_bare else f"{key} = {text}"))


def _print_overview(found: "ModelInfo") -> None:
    for label, text in _lines(found):
        if text:
            print(f"{label:16}{printable(text)}")
    width = max((len(kind.name) for kind in found.tensor_kinds), default=0)
    for kind in found.tensor_kinds:
        types = ", ".join(f"{type_} {format_size(size)}" for type_, size in kind.types.items())
        shown = types if len(kind.types) > 1 else next(iter(kind.types))
        print(f"  {printable(kind.name):{width}}  {kind.count:4} x  {format_size(kind.size):>10}  {shown}")
    for note in found.notes:
        print(f"note: {printable_lines(note)}")


def _lines(found: "ModelInfo") -> Iterator[tuple[str, str]]:
    if found.imatrix:
        yield "Kind", "importance matrix"
        yield from ((subject.capitalize(), phrase) for subject, phrase in found.imatrix.summary().items())
        yield "Size on disk", format_size(found.model_size * 2**20)
        return
    total = sum(found.precision.values())
    yield "Architecture", f"{found.architecture} ({'supported' if found.supported else 'not supported'})"
    yield (
        "Shape",
        _listed(layers=found.layers, wide=found.hidden_size, heads=found.attention_heads, tokens=found.vocab_size),
    )
    yield (
        "Experts",
        _listed(
            routed=found.experts,
            per_token=found.experts_per_token,
            shared=found.shared_experts,
            wide=found.expert_width,
        ),
    )
    yield "MLA ranks", _listed(for_queries=found.q_lora_rank, for_keys_and_values=found.kv_lora_rank)
    yield (
        "Parameters",
        _listed(in_total=found.parameters, active=found.active_parameters, more_for_MTP=found.mtp_parameters),
    )
    yield "Size on disk", format_size(found.model_size * 2**20) if found.model_size else ""
    yield "Precision", ", ".join(f"{name} {count / total:.1%}" for name, count in found.precision.items() if count)
    yield "Context", _listed(tokens=found.max_context_length)
    yield "KV cache", f"{format_size(found.kv_cache_per_token)} per token at F16" if found.kv_cache_per_token else ""
    yield "Stop tokens", ", ".join(f"{stop.text} ({stop.id})" for stop in found.stop_tokens)
    yield "Tensors", _listed(in_all=sum(kind.count for kind in found.tensor_kinds))
    for outtype, size in found.output_sizes.items():
        yield f"As {outtype}", format_size(size)
    if projector := found.projector:
        shape = _listed(layers=projector.layers, wide=projector.hidden_size, parameters=projector.parameters)
        yield "Projector", f"{projector.type}: {shape}; for a text model that is {projector.text_hidden_size} wide"
        yield "With --mmproj", ", ".join(f"{name} {format_size(size)}" for name, size in projector.output_sizes.items())


def _listed(**counts: int | None) -> str:
    return ", ".join(f"{count:,} {label.replace('_', ' ')}" for label, count in counts.items() if count)

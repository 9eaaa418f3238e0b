"""A release's model card, written for those who download it, and its place among the publisher's own words."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from math import inf
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote

from convert.checks.grades import GRADES, explanation, grade_of
from convert.checks.plot import UNQUANTISED_BITS, Point
from convert.markdown import code_span
from convert.model.front_matter import CARD_KEYS, join_front_matter, split_front_matter
from convert.plan.types import NVFP4_CAVEAT
from convert.releasing.manifest import DRAFT_PREFIX, FileRecord, Manifest, TypeRecord, is_companion
from convert.releasing.names import repository_name, tag_of
from convert.specs.values import BUILTIN, is_size
from convert.units import format_size

PLOT = "quality.png"
_GOOD_DIVERGENCE = 0.05  # about what Q4_K_M usually has
_ABOUT_AS_SMALL = 1.1
_USUAL_BITS = 4.8  # without figures, the type nearest to this serves as the example
_LONGEST_OLLAMA_NAME = 60
_QUALITY_HEADINGS = ("KL divergence", "Top-1 agreement", "Perplexity", "Grade")
_CURRENT_BUILD = "23 November 2026 (commit `f5e6915`)"  # the one in llama-cpp-python 0.3.38

BEGIN = "<!-- moe2gguf:begin -->"
END = "<!-- moe2gguf:end -->"
_ADVICE = "<!-- moe2gguf writes this block again on each run. Put your own words above or below it. -->"
# A first line whose last line was deleted begins no block: the publisher's words may follow it.
_BLOCK = re.compile(rf"^{BEGIN}[ \t]*\r?$(?:(?!^{BEGIN}).)*?^{END}", re.DOTALL | re.MULTILINE)


def front_matter_of(manifest: Manifest) -> dict[str, Any]:
    fields, changes = dict(manifest.source_card), manifest.changes
    if "general.license" in changes and changes["general.license"].value != fields.get("license"):
        fields = {field: value for field, value in fields.items() if field not in ("license_name", "license_link")}
    fields |= {field: changes[key].value for field, key in CARD_KEYS.items() if key in changes}
    if base_model := manifest.options.get("base_model"):
        fields |= {"base_model": base_model, "base_model_relation": "finetune" if manifest.adapters else "quantized"}
    return {field: value for field, value in fields.items() if value is not None}


def repository_of(manifest: Manifest) -> str:
    return str(manifest.options.get("repo") or f"YOUR-NAME/{repository_name(manifest.title)}")


def points_of(manifest: Manifest) -> dict[str, Point]:
    return {
        key: Point(key.upper(), record.size, record.bits_per_weight, quality.kl_mean, quality.kl_mean_error)
        for key, record in manifest.types.items()
        if (quality := record.quality)
    }


def card_text(manifest: Manifest, *, has_plot: bool) -> str:
    revision = f" at revision {code_span(manifest.source_revision)}" if manifest.source_revision else ""
    adapters = ", ".join(f"{code_span(each.name)} (scale {each.scale:g})" for each in manifest.adapters)
    merged = f" It includes the adapters {adapters}." if adapters else ""
    sections = [
        f"# {code_span(manifest.title)} in GGUF",
        f"Converted from {code_span(manifest.source)}{revision} with moe2gguf {manifest.tool_version}.{merged}",
        *_files(manifest),
        *(_running(manifest) if manifest.models else ()),
        *_quality(manifest, has_plot=has_plot),
        *_calibration(manifest),
        *_caveats(manifest),
    ]
    return "\n\n".join(sections)


def _recommended(manifest: Manifest) -> str:
    """The best of the smallest files that are close to the source, or else the closest that is quantised."""
    points, models = points_of(manifest), manifest.models
    points = {key: each for key, each in points.items() if each.bits_per_weight < UNQUANTISED_BITS} or points
    if good_sizes := [point.size for point in points.values() if point.kl_mean <= _GOOD_DIVERGENCE]:
        points = {key: point for key, point in points.items() if point.size <= _ABOUT_AS_SMALL * min(good_sizes)}
    if points:
        return min(points, key=lambda key: points[key].kl_mean)
    return min(models, key=lambda key: (abs(models[key].bits_per_weight - _USUAL_BITS), key))


def _files(manifest: Manifest) -> Iterator[str]:
    points, models = points_of(manifest), manifest.models
    best = _recommended(manifest) if points else None
    yield "## Which file to take"
    advice = "Take the largest file that fits in your memory with a few GB to spare for the context."
    if best:
        why = "is the closest to the source of the quantised files"
        if points[best].kl_mean <= _GOOD_DIVERGENCE:
            why = f"is the best of the smallest files whose KL divergence is at most {_GOOD_DIVERGENCE}"
        advice = (
            f"**{best.upper()}** ({format_size(points[best].size)}) {why}, so start there. If your memory calls for "
            "another size, take the lowest KL divergence among the files that fit, with a few GB to spare."
        )
    yield advice
    headings = ["Size", "Bits per weight", *(_QUALITY_HEADINGS if points else ())]
    rows = [f"| Type | File | {' | '.join(headings)} | Notes |", f"|---|---|{'---:|' * len(headings)}---|"]
    for key, record in sorted(manifest.types.items(), key=lambda item: (item[0] not in models, -item[1].size)):
        cells = [*_file_cells(key, record), *(_quality_cells(record, manifest) if points else ())]
        rows.append(f"| {' | '.join(cells)} | {_notes(key, record, points, best)} |")
    yield "\n".join(rows)
    if any(is_size(record.options["type"]) for record in models.values()):
        yield (
            "In a file that is named after a size, each tensor has the type that serves best within that size. A "
            "standard type at the end of its name only says about how many bits it has."
        )
    if any(len(record.files) > 1 for record in manifest.types.values()):
        yield "A type of several files lies in a folder of its own. Download all of them, and load the first."
    yield "`sha256sum -c --ignore-missing SHA256SUMS` checks the files that you have downloaded."


def _file_cells(key: str, record: TypeRecord) -> list[str]:
    more = f" and {len(record.files) - 1} more" if len(record.files) > 1 else ""
    return [key.upper(), _link(record.files[0]) + more, format_size(record.size), f"{record.bits_per_weight:.2f}"]


def _quality_cells(record: TypeRecord, manifest: Manifest) -> list[str]:
    if not (quality := record.quality):
        return [""] * len(_QUALITY_HEADINGS)
    source_perplexity = manifest.evaluation.source_perplexity if manifest.evaluation else inf
    return [
        f"{quality.kl_mean:.3g} ± {quality.kl_mean_error:.2g}",
        f"{quality.top1_agreement:.1%}",
        f"{quality.perplexity:.2f}",
        grade_of(quality.kl_mean, quality.perplexity, source_perplexity).name,
    ]


def _notes(key: str, record: TypeRecord, points: Mapping[str, Point], recommended: str | None) -> str:
    better = [other for other in points.values() if key in points and other.beats(points[key])]
    rival = min(better, key=lambda each: each.kl_mean).label if better else None
    notes = {
        "**Recommended.**": key == recommended,
        f"{rival} is no larger, and better.": rival,
        "A draft model, and no model of its own.": is_companion(key),
        "Only its routed experts are below 8 bits.": record.options.get("recipe"),
        "It was made from a quantised file.": record.is_requantised,
        "It lacks later changes to the metadata.": record.has_old_keys,
        "A later moe2gguf converts it differently.": record.is_outdated,
    }
    return " ".join(note for note, holds in notes.items() if holds)


def _running(manifest: Manifest) -> Iterator[str]:
    example, models = _recommended(manifest), manifest.models
    projectors = [record.files[0] for record in manifest.projectors.values()][:1]
    for_llama_cpp = {key: record for key, record in models.items() if record.options.get("target") != "ollama"}
    yield "## Running it"
    if for_llama_cpp:
        first = example if example in for_llama_cpp else next(iter(for_llama_cpp))
        others = sorted((key for key in for_llama_cpp if key != first), key=lambda key: -models[key].size)
        yield f"{_oldest_build(for_llama_cpp, projectors)} This command downloads and runs {first.upper()}:"
        yield _commands(_server(manifest, models[first]))
        if others:
            yield "These do the same for the other types:"
            yield _commands(*(_server(manifest, models[key]) for key in others))
        if manifest.run_flags:
            yield f"Keep {code_span(shlex.join(manifest.run_flags))} in any command of your own. The caveats say why."
        for projector in projectors:
            yield (
                f"Images need {_link(projector)} ({format_size(projector.size)}), which goes with every type. `-hf` "
                "downloads it too. Beside a file that you have downloaded yourself, give it with `--mmproj`."
            )
        yield from _drafting(manifest, models[first])
    yield from _ollama(manifest, models[example], projectors)


def _oldest_build(models: dict[str, TypeRecord], projectors: list[FileRecord]) -> str:
    newer = [key.upper() for key, record in models.items() if not record.runs_in_b9222]
    if len(newer) == len(models):
        return f"The oldest llama.cpp that is known to run these files is that of {_CURRENT_BUILD}."
    exceptions = ", ".join([*newer, *["images"] * len(projectors)])
    but = f" For {exceptions}, take one of {_CURRENT_BUILD} or later." if exceptions else ""
    return f"The oldest llama.cpp that is known to run these files is build b9222.{but}"


def _server(manifest: Manifest, record: TypeRecord) -> list[str]:
    repository, path = repository_of(manifest), record.first_path
    tag = tag_of(path, manifest.stem, [each.first_path for each in manifest.models.values()])
    where = ["-hf", f"{repository}:{tag}"] if tag else ["-hf", repository, "--hf-file", path]
    return ["llama-server", *where, *manifest.run_flags]


def _drafting(manifest: Manifest, example: TypeRecord) -> Iterator[str]:
    drafts = [record for key, record in manifest.types.items() if key.startswith(DRAFT_PREFIX)]
    command = [*_server(manifest, example), "--spec-type", "draft-mtp"]
    if example.options.get("mtp") == "keep":
        subject = "The file includes the model's multi-token-prediction (MTP) layer."
    elif drafts:
        draft = min(drafts, key=lambda record: len(record.files))
        subject = (
            f"{_link(draft.files[0])} ({format_size(draft.size)}) is the model's multi-token-prediction (MTP) layer."
        )
        if len(draft.files) > 1:  # -hf finds only a draft that is one file
            command += ["--model-draft", draft.first_path]
    else:
        return
    yield (
        f"{subject} It guesses the next tokens, and the model checks several guesses at once, which can make it answer "
        f"faster at the same quality. That needs a llama.cpp of {_CURRENT_BUILD} or later:"
    )
    yield _commands(command)


def _ollama(manifest: Manifest, record: TypeRecord, projectors: list[FileRecord]) -> Iterator[str]:
    """Ollama's llama.cpp is older than ours, and a Modelfile cannot give flags."""
    name = repository_name(manifest.title).removesuffix("-GGUF").lower()[:_LONGEST_OLLAMA_NAME].strip("-.")
    own = record.modelfile or next((each.modelfile for each in manifest.types.values() if each.modelfile), None)
    if own:
        yield f"For Ollama 0.24, download {code_span(own)} and the file that it names:"
        yield _commands(["ollama", "create", name, "-f", own], ["ollama", "run", name])
    elif record.runs_in_b9222 and not manifest.run_flags and record.options.get("target") != "ollama":
        sources = shlex.join(f"./{file.path}" for file in (*record.files, *projectors))
        yield "For an Ollama of August 2026 or later, download the files that the first line names:"
        write = f"printf 'FROM %s\\n' {sources} > Modelfile"
        yield _commands(write, ["ollama", "create", name, "-f", "Modelfile"], ["ollama", "run", name])


def _quality(manifest: Manifest, *, has_plot: bool) -> Iterator[str]:
    evaluation = manifest.evaluation
    if not evaluation or not points_of(manifest):
        return
    yield "## Quality"
    if has_plot:
        yield f"![KL divergence against size]({PLOT})"
    flattered = " That is also the text that calibrated the files, so the figures flatter them."
    yield (
        f"Each file with figures ran in llama.cpp, and was compared with {evaluation.reference} on "
        f"{evaluation.scored_tokens:,} tokens of {_named(evaluation.texts)}."
        f"{flattered * evaluation.is_calibration_text}"
    )
    yield (
        "- **KL divergence** is how far the file's predictions are from those. It is 0 for a perfect copy, and of the "
        "three figures it is the one to choose by. The number after the sign is one standard error.\n"
        "- **Top-1 agreement** is how often both favour the same next token.\n"
        "- **Perplexity** is how much the text surprises the file, so lower is better. That of "
        f"{evaluation.reference} is {evaluation.source_perplexity:.2f}.\n"
        "- **Grade** is a rule of thumb for what that means in use."
        + "".join(f"\n  - {explanation(grade)}" for grade in GRADES)
    )


def _named(texts: Sequence[str]) -> str:
    return ", ".join(
        code_span(text) + " (moe2gguf's own text, which is model-written)" * (text == BUILTIN) for text in texts
    )


def _calibration(manifest: Manifest) -> Iterator[str]:
    lines = []
    small = {key: each for key, each in manifest.types.items() if each.imatrix or each.bits_per_weight < 8}
    for digest in dict.fromkeys(record.imatrix for record in small.values()):
        subject = ", ".join(key.upper() for key, record in small.items() if record.imatrix == digest)
        if matrix := next((each for each in manifest.imatrices if digest and each.digest == digest), None):
            amount = f"{matrix.tokens:,} tokens of " if matrix.tokens else ""
            texts = f", measured on {amount}{_named(matrix.texts)}" if matrix.texts else ""
            lines.append(f"- {subject}: {_link(matrix)}{texts}.")
        else:
            lines.append(f"- {subject}: {'a matrix that is not in this release' if digest else 'none'}.")
    if lines:
        yield "## Calibration"
        yield "An importance matrix tells the quantiser which weights matter most on real text. The files used these:"
        yield "\n".join(lines)
    if with_feedback := [key.upper() for key, record in small.items() if record.feedback]:
        plain = [key.upper() for key, record in small.items() if not record.feedback]
        yield (
            f"The weights of {', '.join(with_feedback)} were rounded with error feedback (GPTQ), in which each weight "
            "makes up for the errors of others on that text. Such files are ordinary GGUF, and run as fast as any."
        ) + (f" Those of {', '.join(plain)} were each rounded to the nearest value." if plain else "")


def _caveats(manifest: Manifest) -> Iterator[str]:
    lines = [f"- {code_span(text)}" for text in (*manifest.warnings, *manifest.caveats)]
    if names := [key.upper() for key, record in manifest.types.items() if record.has_nvfp4]:
        lines.append(f"- Run {', '.join(names)} only in a current llama.cpp, since {NVFP4_CAVEAT}.")
    if lines:
        yield "## Caveats"
        yield "\n".join(lines)


def _link(file: FileRecord) -> str:
    return f"[{code_span(PurePosixPath(file.path).name)}]({quote(file.path)})"


def _commands(*commands: str | list[str]) -> str:
    return "\n".join(["```sh", *(each if isinstance(each, str) else shlex.join(each) for each in commands), "```"])


# README.md: our block and our front matter, beside the publisher's.


def new_readme(front_matter: Mapping[str, Any], card: str) -> str:
    return join_front_matter(front_matter, f"\n{_block(card)}\n")


def update_readme(text: str, earlier: Mapping[str, Any], front_matter: Mapping[str, Any], card: str) -> str | None:
    """None if there is no block. `earlier` is the front matter that we wrote last: what differs from it stays."""
    block = _BLOCK.search(text)
    if not block:
        return None
    newline = "\r\n" if "\r\n" in block[0] else "\n"
    text = text[: block.start()] + _block(card).replace("\n", newline) + text[block.end() :]
    present, body = split_front_matter(text)
    if present is None or (earlier and body == text):  # the publisher has broken or deleted it
        return text
    merged = dict(present)
    for key in (key for key in {**earlier, **front_matter} if present.get(key) == earlier.get(key)):
        if key in front_matter:
            merged[key] = front_matter[key]
        else:
            merged.pop(key, None)
    return text if merged == present else join_front_matter(merged, body, newline)


def _block(card: str) -> str:
    return f"{BEGIN}\n{_ADVICE}\n\n{card}\n\n{END}"

"""Our part of a release's model card."""

import shlex
from collections.abc import Iterator
from pathlib import PurePosixPath
from urllib.parse import quote

from convert.markdown import code_span
from convert.plan.exact_notes import NVFP4_CAVEAT
from convert.publishing.manifest import DRAFT_PREFIX, FileRecord, Manifest, QualityRecord
from convert.publishing.upload import repository_name
from convert.units import format_size

PLOT = "quality.png"
_LONGEST_OLLAMA_NAME = 60
_USUAL_BITS = 4.8  # the type nearest to this serves as the example


def card_text(manifest: Manifest, modelfiles: dict[str, str]) -> str:
    """`modelfiles` has the path of each type's own Modelfile, if it was made for Ollama."""
    revision = f" at revision {code_span(manifest.source_revision)}" if manifest.source_revision else ""
    sections = [
        f"# {code_span(manifest.name)} in GGUF",
        f"Converted from {code_span(manifest.source)}{revision} with moe2gguf {manifest.tool_version}.",
        *_files(manifest),
        *_running(manifest, modelfiles),
        *_quality(manifest),
    ]
    if any(key.removeprefix(DRAFT_PREFIX) == "nvfp4" for key in manifest.types):
        advice = "Run the NVFP4 files in a current llama.cpp, or take another type."
        sections += ["## NVFP4", f"Beware that {NVFP4_CAVEAT}. {advice}"]
    if manifest.warnings:
        sections += ["## Warnings", "\n".join(f"- {code_span(warning)}" for warning in manifest.warnings)]
    return "\n\n".join(sections)


def measured_types(manifest: Manifest) -> dict[str, QualityRecord]:
    """Those whose figures can be compared, since they come from the latest text."""
    qualities = {key: record.quality for key, record in manifest.types.items() if record.quality}
    return {key: quality for key, quality in qualities.items() if quality.text_digest == manifest.text_digest}


def _files(manifest: Manifest) -> Iterator[str]:
    measured = measured_types(manifest)
    headings = ["Size", "Bits per weight"]
    if measured:
        headings += ["KL divergence", "Top-1 agreement", "Perplexity"]
    lines = [f"| Type | File | {' | '.join(headings)} |", "|---|---|" + "---:|" * len(headings)]
    for key, record in sorted(manifest.types.items(), key=lambda item: -item[1].size):
        files = _link(record.files[0])
        if len(record.files) > 1:
            files += f" and {len(record.files) - 1} more"
        cells = [key.upper(), files, format_size(record.size), f"{record.bits_per_weight:.2f}"]
        if quality := measured.get(key):
            divergence = f"{quality.kl_mean:.3g} ± {quality.kl_mean_error:.2g}"
            cells += [divergence, f"{quality.top1_agreement:.1%}", f"{quality.perplexity:.2f}"]
        elif measured:
            cells += [""] * 3
        lines.append(f"| {' | '.join(cells)} |")
    yield "\n".join(lines)
    if any(len(record.files) > 1 for record in manifest.types.values()):
        yield "A type of several files lies in a folder of its own. Download all of them, and load the first."
    if manifest.imatrix:
        yield f"The importance matrix of this release is {_link(manifest.imatrix)}."
    yield "`sha256sum -c --ignore-missing SHA256SUMS` checks the files that you have downloaded."


def _running(manifest: Manifest, modelfiles: dict[str, str]) -> Iterator[str]:
    models = {key: record for key, record in manifest.types.items() if not key.startswith(DRAFT_PREFIX)}
    if not models:
        return
    key = min(models, key=lambda key: (abs(models[key].bits_per_weight - _USUAL_BITS), key))
    files = models[key].files
    name = repository_name(manifest.name).removesuffix("-GGUF").lower()[:_LONGEST_OLLAMA_NAME].strip("-.")
    projectors = [record.files[0] for record in manifest.projectors.values()][:1]
    yield "## Running it"
    for projector in projectors:
        yield f"For images, also download {_link(projector)} ({format_size(projector.size)}). It goes with every type."
    if key in modelfiles:
        yield "These files are made for Ollama 0.24:"
        yield _commands(["ollama", "create", name, "-f", modelfiles[key]], ["ollama", "run", name])
        return
    with_projector = [word for projector in projectors for word in ("--mmproj", projector.path)]
    yield "In llama.cpp:"
    yield _commands(["llama-server", "--model", files[0].path, *with_projector, *manifest.run_flags])
    yield "In an Ollama of August 2026 or later:"
    sources = shlex.join(f"./{file.path}" for file in (*files, *projectors))
    write = f"printf 'FROM %s\\n' {sources} > Modelfile"
    yield _commands(write, ["ollama", "create", name, "-f", "Modelfile"], ["ollama", "run", name])
    if manifest.run_flags:
        yield f"This model needs {code_span(shlex.join(manifest.run_flags))}, which a Modelfile cannot give."


def _quality(manifest: Manifest) -> Iterator[str]:
    if quality := next(iter(measured_types(manifest).values()), None):
        yield "## Quality"
        yield (
            f"Each type ran in llama.cpp and was compared with the source on {quality.scored_tokens:,} tokens of "
            f"{', '.join(map(code_span, quality.texts))}. KL divergence is how far its predictions are from the "
            "source's, so lower is better, and ± is one standard error. Top-1 agreement is how often both favour the "
            f"same next token. The source's own perplexity is {quality.source_perplexity:.2f}."
        )
        yield f"![KL divergence against size]({PLOT})"


def _link(file: FileRecord) -> str:
    return f"[{code_span(PurePosixPath(file.path).name)}]({quote(file.path)})"


def _commands(*commands: str | list[str]) -> str:
    return "\n".join(["```sh", *(each if isinstance(each, str) else shlex.join(each) for each in commands), "```"])

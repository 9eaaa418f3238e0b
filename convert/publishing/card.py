"""The model card and the checksums of a release."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import yaml

from convert.markdown import code_span
from convert.plan.exact_notes import NVFP4_CAVEAT
from convert.publishing.manifest import Manifest
from convert.units import format_size

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def model_card(name: str, manifest: Manifest, source_card: Mapping[str, Any]) -> str:
    about = {key: source_card[key] for key in _INHERITED if _is_plain(source_card.get(key))} | {"tags": ["gguf"]}
    if "/" in manifest.source:
        about |= {"base_model": manifest.source, "base_model_relation": "quantized"}
    revision = f" at revision {code_span(manifest.source_revision)}" if manifest.source_revision else ""
    lines = [
        f"---\n{yaml.safe_dump(about, default_style=None)}---\n",
        f"# {code_span(name)} in GGUF\n",
        f"Converted from {code_span(manifest.source)}{revision} with moe2gguf {manifest.tool_version}.\n",
        "| File | Type | Size | Bits per weight |",
        "|---|---|---:|---:|",
        *(
            f"| [{code_span(file.path)}]({quote(file.path)}) | {outtype.upper()} | {format_size(file.size)} "
            f"| {record.bits_per_weight:.2f} |"
            for outtype, record in manifest.types.items()
            for file in record.files
        ),
        "\nOf a type with several files, download all and load the first. `sha256sum -c SHA256SUMS` checks a download.",
    ]
    for file in (file for record in manifest.projectors.values() for file in record.files):
        lines += [
            "\n## Images\n",
            f"For images, also download [{code_span(file.path)}]({quote(file.path)}) ({format_size(file.size)}), and "
            "give it to llama.cpp with `--mmproj`. It goes with every type.",
        ]
    if any(outtype.removeprefix("mtp-") == "nvfp4" for outtype in manifest.types):
        lines += [
            "\n## NVFP4\n",
            f"Beware that {NVFP4_CAVEAT}. Run the NVFP4 files in a current llama.cpp, or take another type.",
        ]
    if manifest.warnings:
        lines += ["\n## Warnings\n", *(f"- {code_span(warning)}" for warning in manifest.warnings)]
    return "\n".join([*lines, ""])


def checksums(manifest: Manifest) -> str:
    return "".join(f"{file.sha256}  {file.path}\n" for file in manifest.files)


def _is_plain(value: object) -> bool:
    return all(isinstance(each, str) and each.isprintable() for each in (value if isinstance(value, list) else [value]))

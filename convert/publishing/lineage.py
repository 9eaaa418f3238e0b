"""The front matter of a release's card: what it inherits, and which model on the Hub it comes from."""

from collections.abc import Mapping, Sequence
from typing import Any

from convert.specs.values import is_hub_id

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def front_matter_for(
    source_card: Mapping[str, Any], source_id: str | None, adapters_bases: Sequence[str]
) -> dict[str, Any]:
    """`source_id` is the source's own id on the Hub. Each merged adapter names what it was trained on."""
    inherited = {key: source_card[key] for key in _INHERITED if _is_plain(source_card.get(key))}
    bases, relation = _bases(source_card, source_id, adapters_bases)
    lineage = {"base_model": bases[0] if len(bases) == 1 else bases, "base_model_relation": relation} if bases else {}
    return inherited | {"tags": ["gguf"]} | lineage


def _bases(card: Mapping[str, Any], source_id: str | None, adapters_bases: Sequence[str]) -> tuple[list[str], str]:
    if source_id:
        return [source_id], "finetune" if adapters_bases else "quantized"
    if trained_on := list(filter(is_hub_id, adapters_bases)):
        return trained_on[:1], "finetune"
    # The source is not on the Hub, so the nearest model there is the one that it was made from.
    stated = card.get("base_model")
    bases = list(filter(is_hub_id, stated if isinstance(stated, list) else [stated]))
    if len(bases) > 1:
        return bases, "merge"
    return bases, "quantized" if card.get("base_model_relation") == "quantized" and not adapters_bases else "finetune"


def _is_plain(value: object) -> bool:
    return all(isinstance(each, str) and each.isprintable() for each in (value if isinstance(value, list) else [value]))

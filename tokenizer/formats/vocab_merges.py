"""vocab.json with merges.txt: byte-level BPE whose split rules live in a transformers class."""

from pathlib import Path

from tokenizer.bpe import ByteLevelModel, checked_ids, checked_merges, choose_pre_tokenizer, products
from tokenizer.files import read_json, read_text
from tokenizer.findings import Findings, examples, quote
from tokenizer.formats.pipeline import report_normalizers
from tokenizer.source import Settings, Source
from tokenizer.split_rules import GPT2, QWEN2, QWEN35

# Each class's split rules and normalizers.
_CLASSES = {
    "GPT2Tokenizer": (GPT2, ()),
    "GPTNeoXTokenizer": (GPT2, ("NFC",)),
    "Qwen2Tokenizer": (QWEN2, ("NFC",)),
    "Qwen3_5Tokenizer": (QWEN35, ("NFC",)),
}
# By the start of `model_type`, the most specific first.
_DEFAULT_CLASSES = {
    "dots3": "Qwen2Tokenizer",
    "gpt2": "GPT2Tokenizer",
    "granite": "GPT2Tokenizer",
    "olmo": "GPTNeoXTokenizer",
    "qwen3_5": "Qwen3_5Tokenizer",
    "qwen4": "Qwen3_5Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
}
# These were not trained with GPT-2's rules, whatever class their configs name.
_NOT_GPT2 = ("dbrx", "granitemoehybrid", "mellum")


def read_vocab_and_merges(path: Path, settings: Settings, pre: str | None, findings: Findings) -> Source:
    ids = checked_ids(read_json(path), path)
    merges_path = path.with_name("merges.txt")
    lines = read_text(merges_path).split("\n")
    if lines[0].startswith("#version"):
        del lines[0]
    merges = checked_merges([line.strip(" ") for line in lines if line.strip(" ")], ids, merges_path)
    _check_complete(ids, merges, settings, findings)

    class_name = _class_name(settings)
    rules, normalizers = _CLASSES.get(class_name, (None, ()))
    if rules is GPT2 and settings.model_type in _NOT_GPT2:
        rules = None
    report_normalizers(normalizers, path, findings)
    if settings.add_prefix_space:
        findings.warnings.append("llama.cpp will not apply the add_prefix_space of tokenizer_config.json")
    if rules is GPT2 and pre is None:
        findings.notes.append(
            f"without tokenizer.json, the split rules are those of {class_name}; "
            "many models name that class and keep other rules in tokenizer.json"
        )
    why_unknown = (
        f"this format has no split rules, and tokenizer_class {quote(class_name)} does not tell them. "
        "Add the model's tokenizer.json if it has one."
    )
    model = ByteLevelModel(merges_path, ids, merges, rules, why_unknown)
    return Source(path, choose_pre_tokenizer(model, settings.model_type, pre, findings), ids)


def _check_complete(ids: dict[str, int], merges: list[str], settings: Settings, findings: Findings) -> None:
    """A merges.txt cut short is still well formed. Whole ones leave only a few stray tokens unmade."""
    explained = {*products(merges), *settings.special_texts}
    explained.update(addition.token.content for addition in settings.additions)
    unmade = [token for token in ids if len(token) > 1 and token not in explained]
    if len(unmade) > len(ids) // 100:
        findings.warnings.append(f"merges.txt may be truncated: no merge in it makes {examples(unmade)}")


def _class_name(settings: Settings) -> str:
    defaults = (name for start, name in _DEFAULT_CLASSES.items() if settings.model_type.startswith(start))
    default = next(defaults, "")
    # Qwen3.5 changed the rules, so its model type says more than an inherited class name.
    if (settings.tokenizer_class, default) == ("Qwen2Tokenizer", "Qwen3_5Tokenizer"):
        return default
    return settings.tokenizer_class or default

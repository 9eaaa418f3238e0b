"""What changes when a file is meant for Ollama 0.24."""

from dataclasses import replace

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.base.runtime import Description, Runtime
from arch.runtimes.architectures import runtime_of
from convert.remarks import Remarks
from convert.targets.ollama.modelfile import chat_settings
from convert.targets.target import Compat
from tokenizer.special_tokens import STOP_ROLES
from tokenizer.split_rules import LACKING_IN_OLLAMA


class Ollama(Compat):
    name = "ollama"
    loads_splits = False
    lacking_split_rules = LACKING_IN_OLLAMA

    def adapt(self, family: Family[DecoderConfig], description: Description, remarks: Remarks) -> Description:
        description = _with_stop_list(super().adapt(family, description, remarks))
        if for_ollama := runtime_of(description.architecture).for_ollama:
            description, own_remarks = for_ollama(family, description)
            remarks.add(own_remarks)
        return description

    def modelfile_settings(self, description: Description, remarks: Remarks) -> str | None:
        return chat_settings(runtime_of(description.architecture).ollama_renderer, description.tokenizer, remarks)

    def _lacks(self, runtime: Runtime) -> bool:
        return runtime.in_ollama == "absent" or super()._lacks(runtime)

    def _report_if_unproven(self, architecture: str, runtime: Runtime, remarks: Remarks) -> None:
        if runtime.in_ollama != "proven":
            remarks.warn(
                f"--target ollama: {architecture} is not known to compute correctly in Ollama; check its answers"
            )


def _with_stop_list(description: Description) -> Description:
    """Ollama's own engine takes its stop ids from a list."""
    named = [description.tokenizer.get(f"tokenizer.ggml.{role}_token_id") for role in STOP_ROLES]
    stops = [stop for stop in named if isinstance(stop, int)]
    return replace(description, tokenizer=description.tokenizer | {"tokenizer.ggml.eos_token_ids": stops})

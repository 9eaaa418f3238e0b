"""What is particular to Ollama and belongs to no one family. A family's `Runtime.for_ollama` adapts its own keys."""

from collections.abc import Iterable

from arch.base.runtime import Renderer, Runtime

# The Ollama of August 2026 loads these in NVFP4, and ignores the experts' scales.
IGNORING_NVFP4_SCALES = ("deepseek2", "deepseek4", "glm4moe", "minimax-m2")


def _glm_prompt(messages: Iterable[tuple[str, str]]) -> str:
    """Ollama's renderer starts a new answer even after a prefilled one."""
    turns = (f"<|{role}|>{'</think>' if role == 'assistant' else ''}{content}" for role, content in messages)
    return f"[gMASK]<sop>{''.join(turns)}<|assistant|><think>"


# The architectures that only Ollama has.
DIALECTS = {
    "glm4moelite": Runtime(
        is_ollama_dialect=True,
        reads_gating=True,
        ollama_renderer=Renderer("glm-4.7", template_marks=("<|observation|>", "<arg_key>"), prompt=_glm_prompt),
    ),
}

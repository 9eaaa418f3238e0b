"""Users' text in a model card."""

import re


def code_span(text: str) -> str:
    """Inline code, which nothing in `text` can end or turn into markup."""
    line = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"

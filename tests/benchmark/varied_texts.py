"""Prose, chat and code, in two halves that share no passage: `python -m tests.benchmark.varied_texts FOLDER`.

The files in `writings` are model-written. The rest comes from Python's language reference and its library.
"""

import inspect
import sys
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics

WRITINGS = Path(__file__).with_name("writings")
MODULES = (
    *("argparse", "asyncio.base_events", "calendar", "csv", "difflib", "email.message", "fractions", "ftplib"),
    *("gzip", "http.client", "ipaddress", "logging.handlers", "pickle", "statistics", "tarfile", "threading"),
)
TOPICS = 8  # in each half
TOPIC_LENGTH, CODE_LENGTH = 1100, 1400  # in characters


def write_texts(folder, name, half):
    """Return the paths of the prose, the conversations and the code."""
    paragraphs = (WRITINGS / "prose.txt").read_text(encoding="utf-8").split("\n\n")
    reference = [" ".join(topics[topic].split()) for topic in sorted(topics)]
    reference = list(dict.fromkeys(text[:TOPIC_LENGTH] for text in reference if len(text) > 3 * TOPIC_LENGTH))
    sources = [inspect.getsource(import_module(module)) for module in MODULES[half::2]]
    contents = {
        "prose.txt": "\n\n".join(paragraphs[half::2] + reference[half::4][:TOPICS]),
        "chat.jsonl": "\n".join((WRITINGS / "chats.jsonl").read_text(encoding="utf-8").splitlines()[half::2]),
        "code.txt": "\n\n".join(source[len(source) // 2 :][:CODE_LENGTH] for source in sources),
    }
    paths = [folder / f"{name}-{kind}" for kind in contents]
    for path, text in zip(paths, contents.values(), strict=True):
        path.write_text(text, encoding="utf-8")
    return paths


if __name__ == "__main__":
    for number, part in enumerate(("cal", "other")):
        write_texts(Path(sys.argv[1]), part, number)

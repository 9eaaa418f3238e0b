"""Remove each key of each family's file, or damage its type or length, and compare `verify` with llama.cpp.

    python -m tests.gguf_files.key_sweep [FAMILY...]

runs the whole sweep. test_keys.py runs a sample of it.
"""

import json
import struct
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE

import gguf
from gguf import GGUFValueType as Kind

from convert import hf2gguf, verify
from tests.support.gguf_bytes import text, value
from tests.support.waiting import ask, running_program

HEADER_ROOM = 2**15
OTHER_KINDS = {
    Kind.UINT32: (Kind.INT32, Kind.UINT64, Kind.FLOAT32),
    Kind.INT32: (Kind.UINT32, Kind.INT64, Kind.FLOAT32),
    Kind.UINT64: (Kind.INT64, Kind.UINT32),
    Kind.FLOAT32: (Kind.FLOAT64, Kind.UINT32),
    Kind.BOOL: (Kind.UINT8, Kind.UINT32),
    Kind.STRING: (Kind.UINT32,),
}


def cast(item, kind):
    if kind == Kind.STRING:
        return str(item)
    number = len(item) if isinstance(item, str) else item
    if kind in (Kind.FLOAT32, Kind.FLOAT64):
        return float(number)
    return int(number) % 2**32 if kind == Kind.UINT32 else int(number)


def damages(kind, content, layers):
    """Other forms of one key, by name, as `write_gguf` takes them."""
    if kind != Kind.ARRAY:
        forms = {other.name: (other, cast(content, other)) for other in OTHER_KINDS[kind]}
        lengths = {"array": layers, "long array": layers + 1}
        return forms | {name: (Kind.ARRAY, (kind, [content] * length)) for name, length in lengths.items()}
    item, items = content
    forms = {f"{each.name} items": (kind, (each, [cast(one, each) for one in items])) for each in OTHER_KINDS[item]}
    if item in (Kind.INT32, Kind.UINT32) and set(items) <= {0, 1}:
        forms["BOOL items"] = (kind, (Kind.BOOL, items))
    if items:
        forms |= {"scalar": (item, items[0]), "short": (kind, (item, items[:-1]))}
        forms["long"] = (kind, (item, [*items, "x y" if item == Kind.STRING else items[-1]]))
    if items and item in (Kind.INT32, Kind.BOOL):
        forms["UINT32 scalar"] = (Kind.UINT32, cast(items[0], Kind.UINT32))
    return forms


class Specimen:
    """A copy of a file with spare room in its header, so that a key can change while the tensors stay."""

    def __init__(self, source, path):
        reader = gguf.GGUFReader(source)
        self.path = path
        self.keys = {
            name: (field.types[0], (field.types[1], field.contents()) if field.types[1:] else field.contents())
            for name, field in reader.fields.items()
            if not name.startswith("GGUF.")
        }
        self.architecture = self.keys["general.architecture"][1]
        self._entries = {key: self._entry(key, *form) for key, form in self.keys.items()}
        self._tensors = [b"".join(part.tobytes() for part in tensor.field.parts) for tensor in reader.tensors]
        self._header_size = int(reader.data_offset) + HEADER_ROOM
        path.write_bytes(bytes(HEADER_ROOM) + source.read_bytes())
        self.write({})

    def cases(self):
        layers = self.keys[f"{self.architecture}.block_count"][1]
        for key, form in self.keys.items():
            yield key, "absent", None
            yield from ((key, name, damaged) for name, damaged in damages(*form, layers).items())

    def write(self, changes):
        """A form of None removes the key."""
        entries = self._entries | {key: form and self._entry(key, *form) for key, form in changes.items()}
        entries = {key: entry for key, entry in entries.items() if entry}
        start = b"GGUF" + struct.pack("<IQQ", 3, len(self._tensors), len(entries) + 1) + b"".join(entries.values())
        tensors = b"".join(self._tensors)
        room = self._header_size - len(start + tensors + self._entry("filler", Kind.STRING, ""))
        with self.path.open("r+b") as file:
            file.write(start + self._entry("filler", Kind.STRING, " " * room) + tensors)
        return self.path

    @staticmethod
    def _entry(key, kind, content):
        return text(key) + struct.pack("<I", kind) + value(kind, content)


@contextmanager
def forking_runtime():
    """Gives a function from a path to what llama.cpp makes of it."""
    script = Path(__file__).parents[1] / "support" / "forking_runtime.py"
    with running_program([sys.executable, "-P", script], stdin=PIPE, stdout=PIPE, text=True) as process:
        yield lambda path: json.loads(ask(process, path))


def may_fail_though_it_runs(key, damage):
    """Faults that the logits of a few tokens need not show, and that `verify` reports on purpose."""
    leaves_out_a_layer = key.endswith("_pattern") and damage == "short"
    return leaves_out_a_layer or damage == "absent" or key == "tokenizer.chat_template"


def is_refused_for_the_key(damage, outcome):
    """Where an absent key has a default, llama.cpp complains only of what does not fit that."""
    return "complaint" in outcome and (damage != "absent" or "not found in model" in outcome["complaint"])


def verdict(damage, outcome, sound_outcome, passes):
    if "complaint" in outcome and not is_refused_for_the_key(damage, outcome):
        return f"llama.cpp's default does not fit, verify {'passes' if passes else 'fails'}"
    runtime = "refuses" if "complaint" in outcome else "runs alike" if outcome == sound_outcome else "runs otherwise"
    return f"llama.cpp {runtime}, verify {'passes' if passes else 'fails'}"


def main(names):
    from fixtures.families import RECIPES

    counts = Counter()
    with forking_runtime() as run:
        for name in names or RECIPES:
            with tempfile.TemporaryDirectory() as folder:
                checkpoint = RECIPES[name].publish(Path(folder, "model"))
                specimen = Specimen(hf2gguf(checkpoint, folder, outtype="f32").paths[0], Path(folder, "damaged.gguf"))
                sound = run(specimen.path)
                for key, damage, form in specimen.cases():
                    path = specimen.write({key: form})
                    found = verdict(damage, run(path), sound, verify(path, threads=1).ok)
                    counts[found] += 1
                    if ("alike" in found) != ("passes" in found) and not may_fail_though_it_runs(key, damage):
                        print(f"{name}: {key}, {damage}: {found}", flush=True)
    print(*(f"{count:6} {found}" for found, count in sorted(counts.items())), sep="\n")
    return counts["llama.cpp refuses, verify passes"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

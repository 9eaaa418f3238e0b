"""The jobs around a conversion, the families with huge tensors, and planning the largest model."""

import json
import os
import random
import subprocess
import sys
from array import array
from math import prod
from pathlib import Path

from fixtures.headers import write_shard
from tests.benchmark.converting import cat_case
from tests.benchmark.measure import MAX_MEGABYTES, Case, conversion

RANK = 16
REAL_FILES = Path(os.environ.get("MOE2GGUF_REAL_FILES", Path(__file__).parents[3] / "shared" / "real"))


def write_adapter(base, folder):
    """On every attention projection and every routed expert."""
    config = json.loads((base / "config.json").read_text())
    hidden, width, experts = config["hidden_size"], config["moe_intermediate_size"], config["n_routed_experts"]
    matrices = {}
    for shard in base.glob("*.safetensors"):
        with shard.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for name, entry in header.items():
            if ".self_attn." in name and "_proj" in name:
                matrices[name.removesuffix(".weight")] = (*entry["shape"], RANK)
            elif name.endswith(".mlp.gate.weight"):
                module = name.replace("gate.weight", "experts")
                matrices[f"{module}.base_layer"] = (2 * width, hidden, RANK * experts)
                matrices[module] = (hidden, width, RANK * experts)
    entries, end = {}, 0
    for module, (rows, columns, rank) in matrices.items():
        for side, shape in (("A", [rank, columns]), ("B", [rows, rank])):
            span = [end, end := end + 4 * prod(shape)]
            entries[f"base_model.model.{module}.lora_{side}.weight"] = {
                "dtype": "F32",
                "shape": shape,
                "data_offsets": span,
            }
    generator = random.Random(0)
    noise = array("f", (generator.gauss(0, 0.01) for _ in range(RANK * 16))).tobytes()
    folder.mkdir(exist_ok=True)
    write_shard(
        folder / "adapter_model.safetensors",
        entries,
        lambda name, dtype, shape: [noise] * (4 * prod(shape) // len(noise)),
    )
    settings = {
        "peft_type": "LORA",
        "peft_version": "0.22.0",
        "r": RANK,
        "target_parameters": ["gate_up_proj", "down_proj"],
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def job_cases(bench):
    large, outfile = bench.checkpoint("bf16"), bench.outfile
    yield (cat := cat_case(bench))

    def case(name, *command):
        return Case(name, command, cat, max_megabytes=MAX_MEGABYTES, rounds=2)

    program = (sys.executable, "-m", "convert")
    yield case(
        "hf2gguf --lora",
        *conversion(large, "bf16", outfile),
        "--lora",
        write_adapter(large, large.with_name("adapter")),
    )
    yield case("experts fuse", *program, "experts", "fuse", large, outfile.with_name("fused"))
    yield case("hf2npz", *program, "hf2npz", large, "--outfile", outfile.with_name("out.npz"))
    for kind in ("deepseek-v4", "qwen4"):
        command = conversion(bench.checkpoint(kind, "fixtures.huge_tensors"), "auto", outfile)
        yield Case(f"{kind} with huge tensors", command, max_megabytes=MAX_MEGABYTES, rounds=1)


def planning_cases(bench):
    if not REAL_FILES.exists():
        print(f"{REAL_FILES} is absent, so planning Kimi K2.5 is not timed")
        return
    folder, name = bench.data / "kimi", "moonshotai--Kimi-K2.5"
    if not folder.exists():
        files = (REAL_FILES / "tensors" / f"{name}.json", REAL_FILES / "configs" / name / "config.json")
        subprocess.run([sys.executable, "-m", "fixtures.listed", *files, folder], check=True)
        (folder / "tokenizer.json").unlink()
        for file in ("tiktoken.model", "tokenizer_config.json"):
            (folder / file).write_bytes((REAL_FILES / "configs" / "moonshotai--Kimi-K2-Instruct" / file).read_bytes())
    command = [*conversion(folder, "auto", folder), "--dry-run"]
    yield Case("Kimi K2.5 --dry-run", command, max_megabytes=1000, max_seconds=5, rounds=2)
    yield Case(
        "Kimi K2.5 --target-size 400G --dry-run", [*command, "--target-size", "400G"], None, None, 1000, 60, rounds=1
    )

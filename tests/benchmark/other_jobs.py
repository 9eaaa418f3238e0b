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
from tests.benchmark.measure import MAX_MEGABYTES, PROGRAM, Case, conversion, importing
from tests.benchmark.quantising import imatrix_of

RANK = 16
MAX_DRY_RUN_RATIO, MAX_PLANNING_MEGABYTES = 13, 1000
REAL_FILES = Path(os.environ.get("MOE2GGUF_REAL_FILES", Path(__file__).parents[3] / "shared" / "real"))


def write_adapter(base, folder, projections="_proj"):
    """On every routed expert, and the attention's projections whose names hold this."""
    config = json.loads((base / "config.json").read_text())
    hidden, width, experts = config["hidden_size"], config["moe_intermediate_size"], config["n_routed_experts"]
    matrices = {}
    for shard in base.glob("*.safetensors"):
        with shard.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for name, entry in header.items():
            if ".self_attn." in name and projections in name:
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

    adapter = write_adapter(large, bench.data / "adapter")
    yield case("`hf2gguf --lora`", *conversion(large, "bf16", outfile), "--lora", adapter)
    yield case("`experts fuse`", *PROGRAM, "experts", "fuse", large, outfile.with_name("fused"))
    yield case("`hf2npz`", *PROGRAM, "hf2npz", large, "--outfile", outfile.with_name("out.npz"))
    for kind in ("deepseek-v4", "qwen4"):
        command = conversion(bench.checkpoint(kind, "fixtures.huge_tensors"), "auto", outfile)
        yield Case(f"the checkpoint `{kind}`", command, cat, max_megabytes=MAX_MEGABYTES, rounds=1)


def adapter_cases(bench):
    base, outfile = bench.checkpoint("bf16"), bench.outfile
    adapter = write_adapter(base, bench.data / "exportable", "o_proj")  # llama.cpp applies none to MLA's other matrices
    yield (imports := importing())
    command = [*PROGRAM, "lora2gguf", adapter, "--base", base, "--outfile", outfile]
    yield Case("`lora2gguf`", command, imports, max_megabytes=MAX_MEGABYTES)
    for method in ("linear", "cat"):
        options = ["--adapter", adapter, "--adapter", adapter, "--method", method, "--output", outfile.with_name("sum")]
        yield Case(f"`lora-merge --method {method}`", [*PROGRAM, "lora-merge", *options], imports, None, MAX_MEGABYTES)


def listed_checkpoint(name, folder):
    """A real model's config and headers, with zeros for weights."""
    files = (REAL_FILES / "tensors" / f"{name}.json", REAL_FILES / "configs" / name / "config.json")
    subprocess.run([sys.executable, "-m", "fixtures.listed", *files, folder], check=True)


def planning_cases(bench):
    if not REAL_FILES.exists():
        print(f"{REAL_FILES} is absent, so planning the largest models is not timed")
        return
    kimi, deepseek = bench.data / "kimi", bench.data / "deepseek"
    if not kimi.exists():
        listed_checkpoint("moonshotai--Kimi-K2.5", kimi)
        (kimi / "tokenizer.json").unlink()
        for file in ("tiktoken.model", "tokenizer_config.json"):
            (kimi / file).write_bytes((REAL_FILES / "configs" / "moonshotai--Kimi-K2-Instruct" / file).read_bytes())
    if not deepseek.exists():
        listed_checkpoint("deepseek-ai--DeepSeek-V3", deepseek)
    yield (imports := importing())

    def case(name, *arguments, ratio=None):
        return Case(name, [*PROGRAM, *arguments], imports, ratio, MAX_PLANNING_MEGABYTES)

    yield case("Kimi K2.5, `--dry-run`", "hf2gguf", kimi, "--dry-run", ratio=MAX_DRY_RUN_RATIO)
    yield case("the same with `--target-size 400G`", "hf2gguf", kimi, "--dry-run", "--target-size", "400G")
    yield case("DeepSeek V3, `--dry-run`", "hf2gguf", deepseek, "--dry-run")
    sizing = ["--target-size", "2.5bpw", "--imatrix", imatrix_of(deepseek)]
    yield case("the same with `--target-size 2.5bpw` and an imatrix", "hf2gguf", deepseek, "--dry-run", *sizing)
    yield case("`info` of Kimi K2.5, with a machine", "info", kimi, "--vram", "96GiB", "--ram", "512GiB")
    yield case("`info` of the BF16 checkpoint", "info", bench.checkpoint("bf16"))
    yield case("`info` of its GGUF file", "info", bench.gguf("bf16"))

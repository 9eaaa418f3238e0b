"""What the cases of one run share: their options, and the folder of their inputs."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.benchmark.measure import conversion


@dataclass
class Bench:
    data: Path
    outfile: Path
    peer: str | None  # another converter's command
    native: str | None  # the folder of llama.cpp's programs, built for this machine
    every_baseline: bool
    device: str | None  # an accelerator

    def checkpoint(self, kind, builder="fixtures.large"):
        folder = self.data / kind
        if not (folder / "config.json").exists():
            subprocess.run([sys.executable, "-m", builder, kind, folder], check=True)
            size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
            print(f"{kind}: {size / 1e9:.2f} GB", file=sys.stderr)
        return folder

    def gguf(self, outtype, kind="bf16"):
        """A checkpoint's file of this type."""
        path = self.data / f"{kind}-{outtype}.gguf"
        if not path.exists():
            subprocess.run(conversion(self.checkpoint(kind), outtype, path), check=True, capture_output=True)
        return path

    def shards(self, kind="bf16"):
        return sorted(self.checkpoint(kind).glob("*.safetensors"))

    def program(self, name):
        """One of llama.cpp's, or None."""
        path = self.native and shutil.which(name, path=self.native)
        if not path:
            print(f"--native names no folder with {name}, so nothing is compared with it")
        return path

    def free_disk(self):
        """Only the BF16 checkpoint and its file stay, since most groups use them."""
        for path in self.data.iterdir():
            if path.name in ("bf16", "bf16-bf16.gguf"):
                continue
            if path.is_file():
                path.unlink()
            else:
                shutil.rmtree(path)

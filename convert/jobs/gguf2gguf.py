"""From a GGUF file to another as one call: split, merged, quantised or dequantised."""

from pathlib import Path
from typing import Unpack

from convert.errors import public_errors
from convert.pipeline.conversion import Conversion
from convert.result import Result
from convert.specs import GGUF_SPECS
from convert.specs.keywords import Gguf2ggufKeywords, shows_keywords
from convert.threads import OnProgress


@shows_keywords
def gguf2gguf(
    source: str | Path,
    outfile: str | Path | None = None,
    *,
    outtype: str = "auto",
    dry_run: bool = False,
    threads: int | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[Gguf2ggufKeywords],
) -> Result:
    """Write a GGUF model again, given any one of its files. Under `auto` each tensor keeps its bytes.

    The rest is as for `hf2gguf`.
    """
    conversion = Conversion.of(options, threads, progress, GGUF_SPECS)
    output = conversion.request.output(outtype, outfile)
    with public_errors():
        imatrix = conversion.read_imatrix()
        return conversion.convert(conversion.load_gguf(source), output, imatrix, dry_run=dry_run)

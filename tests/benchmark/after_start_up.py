"""The seconds from the first report of `calibrate` to its end: MODEL TEXT OUTFILE DEVICE TOKENS [sensitivity].

With `sensitivity`, the matrix is made first, and only adding the sensitivities counts.
"""

import sys
import time

from convert import calibrate

model, text, outfile, device, tokens, *sensitivity = sys.argv[1:]
for is_second in range(1 + len(sensitivity)):
    times = []
    calibrate(
        model,
        text,
        outfile,
        device=device,
        tokens=int(tokens),
        sensitivity=bool(is_second),
        progress=lambda *_, times=times: times.append(time.perf_counter()),
    )
print(time.perf_counter() - times[0])

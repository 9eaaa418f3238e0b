"""Run a command while another process keeps one core busy, and print the seconds that it took."""

import subprocess
import sys
import time

with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
    try:
        started = time.perf_counter()
        subprocess.run(sys.argv[1:], check=True)
        print(time.perf_counter() - started)
    finally:
        neighbour.kill()

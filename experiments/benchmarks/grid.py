"""`ablate.sh` against the same cells' own commands, one for each core at a time, as `xargs -P` runs them."""

import shlex
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from timing import LLAMA_SMALL, report, timed

from llama_small.process import usable_cores

ABLATE = Path(__file__).parent.parent / "ablate.sh"


def grid() -> None:
    print("The grid of ablate.sh, with its report, against its cells' commands in parallel")
    with tempfile.TemporaryDirectory() as folder:
        # Both sides find the tokens and the compiled code in their caches.
        brief = [
            "--epochs",
            0.05,
            "--warmup",
            0,
            "--seeds",
            1,
            "--compile",
            "--out",
            f"{folder}/warm",
            "--json",
        ]
        timed([ABLATE, *brief])
        ours = timed([ABLATE, "--out", f"{folder}/study", "--json"])
        cells = ours.output["cells"]
        report(f"ablate.sh, {len(cells)} cells", f"{ours.seconds:.0f} s")
        commands = [_alone(cell, f"{folder}/{index}") for index, cell in enumerate(cells)]
        began = time.time()
        with ThreadPoolExecutor(usable_cores()) as jobs:
            list(jobs.map(lambda command: timed(command, {"OMP_NUM_THREADS": "1"}), commands))
        parallel = time.time() - began
    report("commands in parallel", f"{parallel:.0f} s")
    report("ratio", f"{parallel / ours.seconds:.2f}x sooner")


def _alone(cell: dict[str, str], out: str) -> list[str]:
    _, *arguments = shlex.split(cell["command"])
    return [*LLAMA_SMALL, *arguments, "--out", out, "--json"]

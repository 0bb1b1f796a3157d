"""`ablate.sh` against a shell loop of torchrun over the same cells."""

import shlex
import tempfile
from pathlib import Path

from timing import LLAMA_SMALL, report, timed

ABLATE = Path(__file__).parent.parent / "ablate.sh"


def grid() -> None:
    print("The grid of ablate.sh, with its report, against a loop of torchrun")
    with tempfile.TemporaryDirectory() as folder:
        # Compiled code depends on the number of threads, so each side warms a cache of its own.
        brief = ["--epochs", 0.05, "--warmup", 0, "--seeds", 1, "--out", f"{folder}/warm", "--json"]
        timed(_launched(timed([ABLATE, *brief]).output["cells"][0], f"{folder}/warm-loop"))
        ours = timed([ABLATE, "--out", f"{folder}/study", "--json"])
        cells = ours.output["cells"]
        report(f"ablate.sh, {len(cells)} cells", f"{ours.seconds:.0f} s")
        loop = sum(timed(_launched(cell, f"{folder}/{index}")).seconds for index, cell in enumerate(cells))
    report("loop", f"{loop:.0f} s")
    report("ratio", f"{loop / ours.seconds:.2f}x sooner")


def _launched(cell: dict[str, str], out: str) -> list[str]:
    launcher, *arguments = shlex.split(cell["command"])
    return [str(Path(LLAMA_SMALL[0]).with_name(launcher)), *arguments, "--out", out, "--json"]

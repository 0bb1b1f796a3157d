"""Hashes of the source that decides a run's result. They are taken at import, as the code itself is."""

import dataclasses
import re
from pathlib import Path

from llama_small.config.architecture import Architecture
from llama_small.storage import fingerprint

PACKAGE = Path(__file__).parent.parent
DECIDING = (
    "model/*.py",
    "recipes/*.py",
    "training/*.py",
    "data/**/*.py",
    "config/schedules.py",
    "evaluation/likelihood.py",
    "execution/micro_batches.py",
    "execution/objective.py",
)


def _code_in(file: Path) -> str:
    """Blank lines and lines that are only a comment decide nothing."""
    lines = file.read_text("utf-8").splitlines()
    return "\n".join(line for line in lines if line.strip() and not line.lstrip().startswith("#"))


def _source_hashes() -> dict[str, str]:
    files = [file for pattern in DECIDING for file in sorted(PACKAGE.glob(pattern))]
    code = {file.relative_to(PACKAGE).as_posix(): _code_in(file) for file in files}
    # The default of a field decides the result too, once the model reads that field.
    words = set(re.findall(r"\w+", code["model/llama.py"]))
    fields = [field for field in dataclasses.fields(Architecture) if field.default is not dataclasses.MISSING]
    code["config/architecture.py"] = str([(f.name, f.default) for f in fields if f.name in words])
    return {name: fingerprint(text)[:12] for name, text in code.items()}


SOURCE_HASHES = _source_hashes()
MODEL_SOURCE = fingerprint([hashed for name, hashed in SOURCE_HASHES.items() if name.startswith("model/")])

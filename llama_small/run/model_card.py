"""The README.md of `best/`. It names the data's files, but no folder of the user's machine."""

import json
import re
from pathlib import PurePath
from typing import Any

from llama_small.console import short
from llama_small.locations import is_hub_name
from llama_small.training.experiment import Experiment


def model_card(experiment: Experiment, step: int, scores: dict[str, float]) -> str:
    plan, model, base = experiment.plan, experiment.architecture, experiment.base
    metadata: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["llama"],
    }
    origin = "trained from scratch"
    if base:
        metadata |= {"base_model": base.name} if is_hub_name(base.name) else {}
        origin = f"trained further from {_code(metadata.get('base_model') or PurePath(base.name).name)}"
    data = [_code(PurePath(location.split("?")[0]).name) for location in experiment.settings.data.data]
    settings = " ".join(f"{name}={value}" for name, value in plan.as_settings().items() if value is not None)
    front = "".join(f"{name}: {json.dumps(value)}\n" for name, value in metadata.items())
    return f"""\
---
{front}---

# A LLaMA of {short(model.parameters)} parameters

It was {origin} with llama_small, and has a context of {model.context:,} tokens. These weights are from step \
{step:,} of {plan.steps:,}, the best of the run's validated steps.

## Data

{", ".join(data) or "Python's standard library"}: {experiment.data.describe(plan)[0]}.

## Validation scores

| loss | perplexity | bits per byte | token accuracy |
|---|---|---|---|
| {scores["loss"]:.4f} | {scores["perplexity"]:.1f} | \
{scores["bits_per_byte"]:.3f} | {scores["accuracy"]:.1%} |

## Settings

`{settings}`
"""


def _code(text: str) -> str:
    return "`" + re.sub(r"[`\s]", " ", text) + "`"

"""The README.md of `best/`. It names the data's files, but no folder of the user's machine."""

import json
import re
from typing import Any

from llama_small.config.own_code import short_reference
from llama_small.console import short
from llama_small.locations import is_hub_name, short_name
from llama_small.training.experiment import Experiment


def model_card(experiment: Experiment, step: int, scores: dict[str, float]) -> str:
    plan = experiment.plan
    model = experiment.architecture
    base = experiment.base
    metadata: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["llama"],
    }
    origin = "trained from scratch"
    if base:
        metadata |= {"base_model": base.name} if is_hub_name(base.name) else {}
        origin = f"trained further from {_code(metadata.get('base_model') or short_name(base.name))}"
    data = [_code(short_name(location)) for location in experiment.settings.data.data]
    values = {name: value for name, value in plan.as_settings().items() if value is not None}
    values |= {name: short_reference(values[name]) for name in experiment.request.own_code}
    settings = " ".join(f"{name}={value}" for name, value in values.items())
    kind = "LLaMA"
    if experiment.changes:
        kind = "changed LLaMA, which only llama_small opens,"
        del metadata["library_name"]
    facts = "".join(f"\n- {line}" for line in experiment.data.describe(plan))
    front = "".join(f"{name}: {json.dumps(value)}\n" for name, value in metadata.items())
    return f"""\
---
{front}---

# A {kind} of {short(model.parameters)} parameters

It was {origin} with llama_small, and has a context of {model.context:,} tokens. These weights are from step \
{step:,} of {plan.steps:,}, the best of the run's validated steps.

## Data

{", ".join(data) or "Python's standard library"}
{facts}

## Validation scores

| loss | perplexity | bits per byte | token accuracy |
|---|---|---|---|
| {scores["loss"]:.4f} | {scores["perplexity"]:.1f} | \
{scores["bits_per_byte"]:.3f} | {scores["accuracy"]:.1%} |

## Settings

{_code(settings)}
"""


def _code(text: str) -> str:
    return "`" + re.sub(r"[`\s]", " ", text) + "`"

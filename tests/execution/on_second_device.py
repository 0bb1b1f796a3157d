"""Runs the product on the CPU and on a second device, and writes what came of it to results.json."""

import dataclasses
import json
import sys
import traceback
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

from llama_small.api import load
from llama_small.evaluation import scorer, text_scores
from llama_small.execution import hardware
from llama_small.execution.foreach import is_worth_merging
from llama_small.parallel.world import World
from llama_small.recipes import optimizers
from llama_small.run import recorder
from llama_small.training import step
from tests.execution.second_device import NAME, MixedDevicesError, counting, plugged_in
from tests.support import ROOT, curve, final_bytes, make_trainer, run, stop_after

VARIANT = f"{ROOT}/experiments/ideas.py:qk_norm"
PRETRAINING, TUNING = map(json.loads, sys.argv[1:])


def losses(values):
    folder = run(values, log_every=1).folder
    return curve(folder) + curve(folder, "val_loss")


def fast(place):
    return losses(PRETRAINING | place)


def llama(place):
    changes = {"recipe": "llama", "tie_embeddings": True, "recompute": True, "dropout": 0.1}
    return losses(PRETRAINING | place | changes)


def resumed(place):
    values = PRETRAINING | place | {"log_every": 1}
    stop_after(2, values)
    assert final_bytes(run(values).folder) == final_bytes(place["out"].replace("resumed", "fast"))
    return curve(place["out"])


def lora(place):
    return losses(TUNING | place | {"lora": True, "lora_dropout": 0.1, "add_tokens": ["Say"]})


def variant(place):
    trained = losses(TUNING | place | {"variant": VARIANT})
    model = load(place["out"], variant=VARIANT, device=place["device"], precision="fp32")
    return [*trained, model.generate("Say", temperature=0, max_new_tokens=3)]


def generation(place):
    model = load(TUNING["model"], device=place["device"], precision="fp32")
    ways = [{"temperature": 0}, {"top_p": 0.9, "repetition_penalty": 1.2}, {"num_beams": 2}]
    prompts = ["The", "The ba du a", "The"]
    return [one.text for way in ways for one in model.complete(prompts, max_new_tokens=4, **way)]


def evaluation(place):
    model = load(TUNING["model"], device=place["device"], precision="fp32")
    files = [PRETRAINING["data"], TUNING["data"]]
    scores = [model.evaluate(file, max_documents=4, cache_dir=TUNING["cache_dir"]).loss for file in files]
    return scores + [score.logprob for score in model.score(["The ba", "The ba du a"])]


def one_step(values):
    trainer, batches, _ = make_trainer(values, world=World(torch.device(NAME)))
    with counting() as whole:
        trainer.train_step(batches(0), 1)
    with counting() as passes:
        trainer.accumulate_gradients(batches(0))
    return dataclasses.asdict(whole) | {"update": whole.operations - passes.operations}


def steps():
    values = {
        "fast": PRETRAINING,
        "llama": PRETRAINING | {"recipe": "llama"},
        "fp16": PRETRAINING | {"precision": "fp16"},
        "lora": TUNING | {"lora": True},
    }
    return {name: one_step(one) for name, one in values.items()}


def generation_in_fp16():
    model = load(TUNING["model"], precision="fp16")
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=SDPA) as attend:
        texts = [one.text for one in model.complete(["The", "The ba du a"], temperature=0, max_new_tokens=4)]
    return {"texts": texts, "keys": sorted({str(call.args[1].dtype) for call in attend.call_args_list})}


def planted():
    """Whether each of two lines is missed, if it forgets the device."""
    members = optimizers._members
    plants = {
        "batch": mock.patch.object(
            step.Trainer, "_dropout_keys", lambda _, places: torch.tensor(places).int()
        ),
        "optimizer": mock.patch.object(optimizers, "_members", lambda groups, n: members(groups.cpu(), n)),
    }
    caught = []
    for name, plant in plants.items():
        try:
            with plant:
                one_step(PRETRAINING | {"dropout": 0.1})
        except MixedDevicesError:
            caught.append(name)
    return caught


def merging():
    """Whether Muon's stacks are merged for its own function, and for one that padding would change."""
    plain = partial(optimizers.orthogonalize, dtype=torch.float32)
    functions = [
        plain,
        partial(optimizers.orthogonalize, dtype=torch.bfloat16),
        lambda x: F.normalize(plain(x), dim=2),
    ]
    return [is_worth_merging(function, [torch.ones(4, 4, device=NAME)]) for function in functions]


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception:
        return {"error": traceback.format_exc()}


SDPA = F.scaled_dot_product_attention
recorder.LAST_SAMPLE_TOKENS = 2  # Each operation is slow there.
hardware.best_device = lambda: NAME
hardware.Hardware.peak_flops = lambda self: 1e12
for table in (scorer.MICRO_BATCH_TOKENS, text_scores.FLOP_WORTH_COMPILING):
    table[NAME] = table["cpu"]

results = {}
for device, context in [("cpu", nullcontext()), ("auto", plugged_in())]:
    with context, counting() as counts:
        for use in (fast, llama, resumed, lora, variant, generation, evaluation):
            before = counts.operations
            result = outcome(use, {"device": device, "out": f"{use.__name__}-{device}"})
            results.setdefault(use.__name__, []).append([result, counts.operations - before])
with plugged_in():
    results |= {check.__name__: outcome(check) for check in (steps, generation_in_fp16, planted, merging)}
Path("results.json").write_text(json.dumps(results))

"""Made-up text, and ways to run and inspect the product."""

import json
import os
import random
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from llama_small.api import load
from llama_small.config.data_settings import DataSettings
from llama_small.config.fields import as_arguments
from llama_small.config.settings import Settings
from llama_small.execution.hardware import prepare_hardware
from llama_small.model.building import model_with
from llama_small.model.llama import Llama
from llama_small.parallel.choice import choose_layout
from llama_small.parallel.world import World
from llama_small.reading.documents import Reader
from llama_small.reading.sources import choose_sources
from llama_small.run.start import train
from llama_small.training.experiment import Experiment
from llama_small.training.request import Request
from llama_small.training.signals import StoppedError
from llama_small.training.step import Trainer

ROOT = Path(__file__).parent.parent
TRAIN = [sys.executable, "-m", "llama_small.train"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def make_documents(count, seed=0, sentences=6):
    """Sentences from a small grammar over a few thousand invented words, some far commoner than others."""
    spelling, draw = random.Random(0), random.Random(seed)
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeioué"]
    words = ["".join(spelling.choices(syllables, k=spelling.randint(1, 3))) for _ in range(4000)]

    def word():
        return words[int(len(words) ** draw.random()) - 1]

    def sentence():
        return f"The {word()} {word()}s a {word()}, and {draw.randint(0, 99)} {word()}."

    return [
        "".join(sentence() + draw.choice("  \n") for _ in range(draw.randint(2, 2 * sentences))).strip()
        for _ in range(count)
    ]


def write_jsonl(path, documents, field="text"):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({field: document}) + "\n" for document in documents))
    return path


def read_documents(*locations, **values):
    settings = DataSettings(data=locations, **values)
    documents = []
    for section in Reader(choose_sources(settings).training[0].files, settings, settings.max_documents):
        documents.append((documents.pop() if section.continues else "") + section.text)
    return documents


def random_model(architecture, dtype=torch.float32):
    """Weights large enough that every layer matters to the output."""
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: torch.randn(weight.shape, generator=generator, dtype=dtype) * 0.3 + (weight.ndim == 1)
        for name, weight in Llama(architecture).named_parameters()
    }
    return model_with(architecture, weights)


def run(base, **changes):
    return train(Settings.of(**base | changes))


def make_trainer(values, micro_batch_size=8, world=None):
    request = Request.of(Settings.of(**values))
    experiment = Experiment(request, request.open_data())
    execution = request.settings.execution
    world = world or World(torch.device(execution.device))
    hardware, layout = prepare_hardware(execution, world.device), choose_layout(execution, world)
    trainer = Trainer(experiment, hardware, layout, micro_batch_size)
    return trainer, experiment.data.batches(experiment.plan), experiment.data


@contextmanager
def during_step(step, action):
    """Call `action` with the trainer once, after `step` whole steps and one micro-batch of the next."""
    original = Trainer.train_step

    def train_step(trainer, batch, lr_scale, check):
        calls = []

        def acting_check():
            calls.append(trainer.step)
            check()
            if calls == [step]:
                action(trainer)

        return original(trainer, batch, lr_scale, acting_check)

    with mock.patch.object(Trainer, "train_step", train_step):
        yield


def stop_after(step, values):
    """Run until SIGTERM comes, after `step` whole steps."""
    with (
        during_step(step - 1, lambda trainer: signal.raise_signal(signal.SIGTERM)),
        pytest.raises(StoppedError),
    ):
        run(values)


def load_model(path, variant="none"):
    stored = load(path, variant=variant).stored
    return stored.model().float(), stored.tokenizer


def logits_of(path, ids, variant="none"):
    model, _ = load_model(path, variant)
    with torch.no_grad():
        return model.logits(model(torch.tensor([ids])))[0]


def make_examples(count):
    """Instructions whose answer follows from them, of very unequal lengths."""
    words = " ".join(make_documents(count)).split()
    return [
        {
            "instruction": f"Say {word}",
            "input": " ".join(words[: n % 3 * 4]),
            "output": f"{word}!" * (1 + n % 2),
        }
        for n, word in enumerate(words[:count])
    ]


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def flags(base, **changes):
    return as_arguments(base | changes)


def events(folder, having):
    path = Path(folder, "metrics.jsonl")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [event for line in lines if line.endswith("\n") and having in (event := json.loads(line))]


def curve(folder, name="loss"):
    return [event[name] for event in events(folder, name)]


def final_bytes(folder):
    return Path(folder, "final", "model.safetensors").read_bytes()


def wait_for_step(folder, step, process):
    deadline = time.monotonic() + 600
    while not any(event["step"] >= step for event in events(folder, "loss")):
        assert process.poll() is None, "the run ended first"
        assert time.monotonic() < deadline
        time.sleep(0.01)


def environment(**values):
    path = os.pathsep.join([str(Path.cwd()), str(Path(sys.executable).parent), os.environ["PATH"]])
    return os.environ | {"PATH": path} | values

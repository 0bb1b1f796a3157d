"""Made-up text, and ways to run and inspect the product."""

import json
import os
import random
import sys
import time
from pathlib import Path

import torch

from llama_small.config.data_settings import DataSettings
from llama_small.config.fields import as_arguments
from llama_small.config.settings import Settings
from llama_small.execution.hardware import prepare_hardware
from llama_small.model.llama import Llama, weight_shapes
from llama_small.model_io.stored_model import StoredModel
from llama_small.parallel.choice import choose_layout
from llama_small.parallel.world import World
from llama_small.reading.documents import Reader
from llama_small.reading.sources import find_sources
from llama_small.run.start import train
from llama_small.training.experiment import Experiment, open_data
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
    for section in Reader(find_sources(settings)[0][0].files, settings, settings.max_documents):
        documents.append((documents.pop() if section.continues else "") + section.text)
    return documents


def random_model(architecture, dtype=torch.float32, dropout=0.0):
    """Weights large enough that every layer matters to the output."""
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: torch.randn(shape, generator=generator, dtype=dtype) * 0.3 + (len(shape) == 1)
        for name, shape in weight_shapes(architecture).items()
    }
    return Llama.from_weights(architecture, weights, dropout)


def run(base, **changes):
    return train(Settings.of(**base | changes))


def make_trainer(values, micro_batch_size=8, world=None):
    settings = Settings.of(**values)
    world = world or World(torch.device(settings.execution.device))
    base = StoredModel(settings.base) if settings.base else None
    experiment = Experiment(settings, base, data := open_data(settings, base))
    execution, plan = settings.execution, experiment.plan
    hardware, layout = prepare_hardware(execution, world.device), choose_layout(execution, world)
    model = experiment.first_model(hardware.dtype)
    trainer = Trainer(model, plan, hardware, layout, micro_batch_size, data.vocabulary, execution.recompute)
    return trainer, data.batches(plan), data


def load_model(path):
    stored = StoredModel(str(path))
    weights = {name: weight.float() for name, weight in stored.weights().items()}
    return Llama.from_weights(stored.architecture, weights), stored.tokenizer


def logits_of(path, ids):
    model, _ = load_model(path)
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

"""From `--time` to ordinary flags: measure this machine, then fix the shape, vocabulary and length."""

import bisect
import dataclasses
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from llama_small.config.fields import as_arguments, seconds_in
from llama_small.config.plan import Plan, Size, make_architecture
from llama_small.config.settings import Settings
from llama_small.console import duration, say
from llama_small.data.text.survey import BYTES_PER_TOKEN, expected_tokens, surveyed_tokens
from llama_small.errors import UserError
from llama_small.execution.hardware import Hardware
from llama_small.execution.memory import choose_micro_batch
from llama_small.parallel.choice import check_layout
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import World, launched_size
from llama_small.reading.sources import choose_sources
from llama_small.training.experiment import Experiment
from llama_small.training.planning import ENDLESS_CORPUS, make_plan
from llama_small.training.request import Request
from llama_small.training.sampled_softmax import flops_per_token
from llama_small.training.scaling_law import LADDER, LAW, fewest_tokens
from llama_small.training.timing import Pace, block_flops_per_second, measure_pace

# With less text than this for each token of the vocabulary, most tokens are too rare to learn.
FEWEST_BYTES_PER_VOCABULARY_ENTRY = 400
SMALLEST_VOCABULARY = 512
SECONDS_TO_CLOSE = 0.5
# Fine-tuning and --init-from repeat their data no more often than this: trained weights soon memorize it.
MOST_EPOCHS_FOR_TRAINED_WEIGHTS = 5


class Choice(NamedTuple):
    shape: dict[str, int]  # flags
    tokens: int  # a first guess, from which the recipe takes its batch size


def fit_to_time(request: Request, hardware: Hardware, layout: Layout, began: float) -> Experiment:
    """`began` is when the command started, by `time.monotonic`. All ranks call this together."""
    asked = request.settings
    world = layout.world
    deadline = began + seconds_in(asked.length.time or "")
    if extended := request.extended:
        deadline -= extended.summary["seconds"]
        if deadline <= began:
            raise UserError(
                f"--extend takes the new total time, and {extended.folder} has already taken "
                f"{duration(extended.summary['seconds'])}. Add that to --time."
            )

    def with_flags(**flags: Any) -> Settings:
        settings = Settings.of(**asked.flat() | {"time": None} | flags)
        return dataclasses.replace(settings, repeats=asked.repeats or asked)

    choice = world.on_main(lambda: _choose(request, hardware, layout, deadline - time.monotonic()))
    # Of a huge corpus, what is read must not depend on the last measurement.
    flags: dict[str, Any] = choice.shape | {"read_tokens": asked.length.read_tokens or 2 * choice.tokens}
    guess = dataclasses.replace(request, settings=with_flags(**flags, max_tokens=choice.tokens, warmup="0"))
    experiment = Experiment(guess, world.main_first(guess.open_data))

    flags["batch_size"] = experiment.plan.batch_size
    micro_batch_size = choose_micro_batch(experiment.plan, asked.execution, hardware, layout)
    pace = measure_pace(experiment, hardware, layout, micro_batch_size)
    seconds_left = world.on_main(lambda: deadline - time.monotonic() - SECONDS_TO_CLOSE)
    flags["max_steps"] = _steps_within(seconds_left, pace, experiment)
    chosen = {name: value for name, value in flags.items() if name != "read_tokens"}
    say(f"For {asked.length.time} on this machine: {' '.join(as_arguments(chosen))}")
    return experiment.with_settings(with_flags(**flags))


def _choose(request: Request, hardware: Hardware, layout: Layout, seconds: float) -> Choice:
    settings = request.settings
    seconds = max(seconds, 1.0)
    guess_tokens = expected_tokens if request.base else surveyed_tokens  # Examples have no survey.
    corpus = Size(max(1 << 12, round(sum(map(guess_tokens, choose_sources(settings.data).training)))))

    def tokens_within(plan: Plan) -> int:
        flops = seconds * layout.world.size * block_flops_per_second(plan.architecture, hardware)
        return max(1, round(min(flops / flops_per_token(plan, 0), LAW.most_epochs * corpus.tokens)))

    if request.base or request.extended:
        plan = request.provisional_plan()
        already = request.extended.summary["tokens"] if request.extended else 0
        return Choice({}, 2 * already + tokens_within(plan))

    best: tuple[float, Choice] | None = None
    for shape, plan in _possible_shapes(settings, corpus):
        try:
            check_layout(settings.execution, plan, layout.world.size)
            choose_micro_batch(plan, settings.execution, hardware, Layout(World(hardware.device)))
        except UserError:  # It doesn't divide among the ranks, or doesn't fit.
            continue
        tokens = tokens_within(plan)
        parameters = plan.architecture.parameters
        loss = LAW.bits_per_byte(parameters, tokens, corpus.tokens)
        if best and (loss > best[0] or tokens < fewest_tokens(parameters)):
            break  # Larger models do worse still, and take longer to measure.
        best = loss, Choice(shape, tokens)
        if tokens < parameters and tokens >= LAW.most_epochs * corpus.tokens:
            break  # The corpus has nothing left to teach a larger model.
    if not best:
        raise UserError("--time finds no model that suits the given flags and this machine. Give --dim too.")
    return best[1]


def smallest_plan(request: Request) -> Plan:
    """Stands in for the chosen plan while the flags are checked. If no shape suits them, it says why."""
    settings = request.settings
    if not (request.base or request.extended):
        for _, plan in _possible_shapes(settings, ENDLESS_CORPUS):
            with suppress(UserError):
                check_layout(settings.execution, plan, launched_size())
                return plan
    return request.provisional_plan()


def _possible_shapes(settings: Settings, corpus: Size) -> Iterator[tuple[dict[str, int], Plan]]:
    """Up the ladder, with the flags that were given as they are."""
    given = settings.flat() | {"time": None, "warmup": "0"}
    rungs = LADDER
    if dim := settings.model.dim:
        nearest = min(LADDER, key=lambda rung: abs(math.log(rung.dim / dim)))
        heads = max(count for count in range(1, nearest.heads + 1) if count == 1 or dim % (2 * count) == 0)
        rungs = [nearest._replace(heads=heads)]
    text_bytes = corpus.tokens * BYTES_PER_TOKEN
    largest_vocabulary = 2 ** int(
        math.log2(max(SMALLEST_VOCABULARY, text_bytes / FEWEST_BYTES_PER_VOCABULARY_ENTRY))
    )
    for rung in rungs:
        rung = rung._replace(vocab_size=min(rung.vocab_size, largest_vocabulary))
        shape = {name: value for name, value in rung._asdict().items() if not given[name]}
        if dim:  # The hidden width follows it.
            shape.pop("hidden_dim", None)
        if settings.data.tokenizer:
            del shape["vocab_size"]
        try:
            shaped = Settings.of(**given | shape)
            architecture = make_architecture(shaped.model, shaped.data.vocab_size or rung.vocab_size)
            plan = make_plan(shaped, architecture, corpus)
        except UserError:  # It doesn't divide as the flags ask.
            continue
        yield shape, plan


def most_useful_epochs(experiment: Experiment) -> float:
    return MOST_EPOCHS_FOR_TRAINED_WEIGHTS if experiment.base else LAW.most_epochs


def _steps_within(seconds: float, pace: Pace, experiment: Experiment) -> int:
    plan = experiment.plan

    def run_seconds(steps: int) -> float:
        values = experiment.settings.flat() | {
            "max_tokens": None,
            "max_steps": steps,
            "batch_size": plan.batch_size,
        }
        return pace.run_seconds(experiment.with_settings(Settings.of(**values)))

    lengths = range(plan.first_step + 1, plan.first_step + 2 + round(2 * max(0, seconds) / pace.step_seconds))
    fitting = bisect.bisect_right(lengths, seconds, key=run_seconds)
    if not fitting:
        raise UserError(
            "--time is too short: getting ready and one validation take all of it. What was prepared is "
            "cached, so the same command may now fit. Otherwise give it longer, or lower --val-bytes."
        )
    most_epochs = most_useful_epochs(experiment)
    useful = max(lengths[0], math.ceil(most_epochs * experiment.data.size.tokens / plan.batch_tokens))
    if useful < lengths[fitting - 1]:
        say(
            f"More than {most_epochs:.0f} epochs wouldn't help on so little data, so the run ends early, "
            f"in about {duration(run_seconds(useful))}."
        )
    return min(useful, lengths[fitting - 1])

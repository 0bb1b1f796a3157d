import json
import math
from pathlib import Path

import pytest

from llama_small.config.plan import Size, make_architecture
from llama_small.config.saved import describe_settings, settings_from_config
from llama_small.config.schedules import SCHEDULERS, Schedule
from llama_small.config.settings import Settings
from llama_small.training.cadence import Cadence
from llama_small.training.planning import make_plan, token_budget
from llama_small.training.sampled_softmax import candidate_count


def plan(corpus_tokens=10**7, vocab_size=32000, **values):
    return make_plan(
        settings := Settings.of(**values), make_architecture(settings.model, vocab_size), Size(corpus_tokens)
    )


@pytest.mark.parametrize(
    ("scheduler", "formula"),
    [
        ("cosine", lambda step: 0.5 + 0.5 * math.cos(math.pi * (step - 10) / 90)),
        ("linear", lambda step: (100 - step) / 90),
        ("constant", lambda step: 1),
        ("wsd", lambda step: 1 if step <= 70 else (100 - step) / 30),
        ("inverse-sqrt", lambda step: (10 / step) ** 0.5),
    ],
)
@pytest.mark.parametrize("floor", [0, 0.1])
def test_schedules_follow_their_formulas(scheduler, formula, floor):
    schedule = Schedule(scheduler, steps=100, warmup_steps=10, min_lr_ratio=floor, decay_fraction=0.3)
    expected = [n / 10 for n in range(1, 11)] + [
        floor + (1 - floor) * formula(step) for step in range(10, 100)
    ]
    assert [schedule(step) for step in range(100)] == pytest.approx(expected)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("steps", [1, 2, 50])
def test_without_warmup_a_run_starts_at_the_peak_and_wastes_no_step(scheduler, steps):
    rates = [Schedule(scheduler, steps, 0)(step) for step in range(steps)]
    assert rates[0] == 1
    assert min(rates) > 0


def test_the_llama_recipe_has_the_published_values():
    p = plan(recipe="llama")
    assert (p.beta1, p.beta2, p.weight_decay, p.lr, p.clip, p.batch_size, p.loss) == (
        0.9,
        0.95,
        0.1,
        1e-3,
        1,
        128,
        "exact",
    )


def test_lengths():
    rows = {"batch_size": 10, "seq_len": 100}
    assert plan(**rows).steps == 10_000
    assert plan(**rows, epochs=0.5).steps == 5000
    assert plan(**rows, max_tokens="2e6").steps == 2000
    assert plan(**rows, max_steps=7).steps == 7
    assert plan(300_001, **rows).steps == 12 * 300
    assert plan(300_001, **rows, recipe="llama").steps == 5 * 300
    assert plan(**rows, warmup="5%").warmup_steps == 500
    assert plan(**rows, warmup=2000).warmup_steps == 2000


def test_a_repeat_reads_as_much_of_a_huge_corpus_as_the_run_and_prepare_did():
    for length, budget in [({"max_tokens": 1e9}, 10**9), ({"epochs": 0.1}, None)]:
        settings = Settings.of(**length, device="cuda", tensor_parallel=2)
        Path("config.json").write_text(json.dumps(describe_settings(settings, plan(**length))))
        repeat = settings_from_config(Path("config.json"), {})
        assert token_budget(settings, plan(**length)) == token_budget(repeat, plan(**length)) == budget
        assert make_plan(repeat, make_architecture(repeat.model, 32000), Size(10**7)) == plan(**length)
        assert (repeat.execution.device, repeat.execution.tensor_parallel) == ("auto", 1)


def test_fast_scales_with_the_budget_and_the_width():
    short, long, wide = plan(max_tokens=1e6), plan(max_tokens=1e9), plan(max_tokens=1e9, preset="base")
    assert short.batch_tokens * 16 <= long.batch_tokens <= 2**18
    assert plan(300_000, epochs=12).weight_decay > 2 * plan(epochs=12 * 0.03).weight_decay
    assert wide.lr < long.lr < short.lr


def test_the_softmax_is_sampled_only_where_that_gains():
    assert plan(max_tokens=1e6).loss == "sampled"
    assert candidate_count(plan(max_tokens=1e6, loss="exact"), 0) == 32000
    assert plan(max_tokens=1e6, vocab_size=1000).loss == "exact"
    assert plan(max_tokens=1e9, preset="1b").loss == "exact"


@pytest.mark.parametrize(
    "values", [{}, {"recipe": "llama", "epochs": 2}, {"preset": "1b", "dim": 512, "max_steps": 99}]
)
def test_resolved_settings_give_the_same_plan(values):
    assert plan(**plan(**values).as_settings()) == plan(**values)


def test_default_validations_ignore_the_length_thin_out_and_cost_under_a_tenth():
    def validated(steps):
        cadence = Cadence.of(
            plan(recipe="llama", max_steps=steps), Settings.of(), 10**7, validation_tokens=130_000
        )
        return [step for step in range(steps + 1) if cadence.validates(step)]

    short, long = validated(1001), validated(100_000)
    assert short[-1] == 1001
    assert short[:-1] == long[: len(short) - 1]
    assert 0.1 * long[0] * 128 * 128 >= 130_000 / 3
    assert long[-2] - long[-3] >= 32 * long[0]


def test_gaps_in_epochs_fall_on_the_step_that_completes_each():
    values = {
        "epochs": 3,
        "batch_size": 4,
        "eval_every": "1ep",
        "save_every": "1.5 epochs",
        "log_every": "0.5ep",
    }
    cadence = Cadence.of(plan(10 * 128 + 1, **values), Settings.of(**values), 10 * 128 + 1, 100)
    due = [
        [step for step in range(1, 9) if asks(step)]
        for asks in (cadence.validates, cadence.saves, cadence.logs)
    ]
    assert due == [[3, 5, 8], [4, 8], [1, 2, 3, 4, 5, 7, 8]]

"""Made-up scores, judged by the sentences that a reader would get."""

import numpy as np
import pytest

from llama_small.comparison.findings import analyse
from llama_small.comparison.labels import value_texts
from llama_small.comparison.measures import Question
from llama_small.comparison.results import ranking_rows
from llama_small.comparison.verdict import make_verdict
from tests.comparison.simulation import draw
from tests.comparison.support import made_up, trial

WOBBLE = 0.002 * np.array([[1, -1, 0], [-1, 1, 0], [0, 1, -1], [0, -1, 1]])


def verdict_on(means):
    return make_verdict(analyse(made_up(np.c_[means] + WOBBLE[: len(means)]), []))


@pytest.mark.parametrize(
    ("means", "opening", "ending"),
    [
        ([5.0, 5.1, 5.2, 5.3], "Best: a 0, b 0", "It beats every other setting."),
        (
            [5.0, 5.001, 5.2, 5.3],
            "No single winner",
            "2 of the 3 others, but can't be told apart from a 0, b 1.",
        ),
        ([5.0, 5.001], "No clear winner: a 0 leads", "can't be told apart from any other setting."),
    ],
)
def test_the_headline_names_a_best_setting_only_if_it_beats_all(means, opening, ending):
    headline = verdict_on(means).headline
    assert (headline[: len(opening)], headline[-len(ending) :]) == (opening, ending)


def test_effects_reversals_and_ties_are_put_in_words():
    effects = verdict_on([5.0, 5.3, 5.2, 5.1]).effects
    assert any(s.startswith("b 0 beat b 1 by 0.100") and s.endswith("on average.") for s in effects)
    assert any(s.startswith("Reversal: b 0 beat b 1 by 0.3") and "a 0, but lost by 0.1" in s for s in effects)
    assert verdict_on([5.0, 5.018, 5.2, 5.191]).effects[-1].startswith("But b 0 did beat b 1 by 0.018")
    (tie,) = verdict_on([5.0, 5.005]).effects
    assert tie.startswith("a 0 and a 1 can't be told apart with 3 seeds; about ")
    assert tie.endswith("would have an 80% chance of showing a lead of 0.005.")


def test_one_seed_ranks_and_says_that_the_noise_is_unknown():
    verdict = make_verdict(analyse(made_up(np.c_[[5.0, 4.0]]), []))
    assert verdict.headline.startswith("No verdict yet: a 1 leads")
    assert "Only one learning rate" in verdict.notes[0]
    assert "beat" not in str(verdict)


def test_a_missing_bad_seed_doesnt_flatter_a_setting():
    scores = np.array([[5.0, 5.001, 6.0], [5.1, 5.1, np.nan]])
    assert analyse(made_up(scores), []).ranked[0].points == [{"a": "0"}]


def test_runs_are_paired_by_seed_where_they_can_be_and_in_order_otherwise():
    nan = np.nan
    shared = analyse(made_up(np.array([[9.0, 5.0, 6.0, 7.0, nan], [nan, 5.1, 6.1, 7.1, nan]])), [])
    assert shared.ranked[1].behind == pytest.approx((0.1, 0), abs=1e-4)
    apart = analyse(
        made_up(np.array([[5.0, 5.01, 5.02, nan, nan, nan], [nan, nan, nan, 6.0, 6.02, 6.0]])), []
    )
    assert apart.ranked[1].is_beaten


def test_noisy_and_diverged_settings_dont_hide_what_the_others_show():
    scores = 5 + 0.01 * draw([1] * 5 + [100] * 3, 4, 1)[0] + np.c_[[-0.1] + [0] * 4 + [3] * 3]
    trials = made_up(scores)
    trials[-1].status = "diverged"
    findings = analyse(trials, [])
    assert [findings.is_noisy(setting) for setting in findings.ranked] == [False] * 5 + [True] * 2
    assert findings.noise < 0.02
    assert all(setting.is_beaten for setting in findings.ranked[1:5])
    assert findings.unranked[0].unranked_because == "diverged in 1 of 4 runs"


def test_runs_on_other_text_are_never_ranked():
    findings = analyse(made_up(np.array([[5.0, 5], [6, 6]])) + made_up(np.c_[[1.0, 1.0]], "other"), [])
    assert [setting.mean for setting in findings.ranked] == pytest.approx([5, 6])
    assert {setting.unranked_because for setting in findings.unranked} == {"validated on other text"}


def test_a_higher_accuracy_wins_whatever_the_loss():
    trials = made_up(np.c_[[5.0, 6.0]] + WOBBLE[:2])
    for one in trials:
        one.task_scores = {"accuracy": 0.1 * one.final("val_loss"), "questions": 1000}
    task = {"kind": "pairs", "label": "blimp", "key": "k"}
    verdict = make_verdict(analyse(trials, [], Question(task=task)))
    assert verdict.headline.startswith("Best: a 1, with a mean accuracy on blimp of 0.6000")
    assert verdict.effects[0].startswith("a 1 beat a 0 by 0.100")
    assert verdict.subject.endswith("higher is better.")
    assert analyse(trials, [], Question("loss", task)).ranked[0].label == "a 0"


def test_a_best_value_at_the_edge_of_its_list_is_pointed_out():
    losses = {"cosine": [5.2, 5.0, 5.1], "linear": [5.2, 5.1, 5.0]}
    trials = [
        trial({"scheduler": scheduler, "lr": lr}, 0, loss, chooses=True)
        for scheduler, row in losses.items()
        for lr, loss in zip(["0.001", "0.003", "0.01"], row, strict=True)
    ]
    notes = make_verdict(analyse(trials, [], Question(best_of=["lr"]))).notes
    assert [note for note in notes if "edge" in note] == [
        "The best --lr is at the edge of the list, the highest tried, for linear. Add a value beyond it."
    ]


def test_labels_hold_as_little_of_a_path_as_tells_it_apart():
    assert value_texts("model", ["/home/me/a/best", "/home/me/b/best", "org/name"]) == [
        "a/best",
        "b/best",
        "org/name",
    ]
    assert value_texts("variant", ["none", "/home/me/ideas.py:norm"]) == ["none", "ideas.py:norm"]
    urls = [["https://me:secret@example.org/a.txt?key=secret"], ["https://example.org/b.txt"]]
    assert value_texts("data", urls) == ["a.txt", "b.txt"]


def test_a_setting_with_fewer_seeds_is_not_flattered_by_the_lucky_ones():
    lucky_then_unlucky = np.array([0, 0, 0, 1, 1])
    scores = np.c_[[3.0, 3.1]] + lucky_then_unlucky
    scores[1, 3:] = np.nan
    findings = analyse(made_up(scores), [])
    _, *rows = ranking_rows(findings)
    assert [row[2] for row in rows] == ["3.4000", "3.5000"]
    assert "3.4000" in make_verdict(findings).headline


def test_where_accuracies_tie_the_loss_chooses_and_ranks():
    question = Question(task={"label": "questions"}, best_of=["lr"])
    nothing_right = {"task_scores": {"accuracy": 0.0, "questions": 30}}
    choosing = [
        trial({"a": "0", "lr": lr}, 0, loss, chooses=True, **nothing_right)
        for lr, loss in [("0.001", 4.0), ("0.003", 3.0), ("0.01", 3.5)]
    ]
    judged = [
        trial({"a": a, "lr": "0.003"}, 1, loss, **nothing_right) for a, loss in [("0", 3.0), ("1", 2.0)]
    ]
    findings = analyse(choosing + judged, [], question)
    assert findings.choices[0].best["lr"] == "0.003"
    assert findings.ranked[0].points[0]["a"] == "1"
    assert "of 0.0000" in make_verdict(findings).headline


def test_runs_that_wait_for_their_scores_have_not_diverged():
    findings = analyse(made_up(np.ones((2, 2))), [], Question(task={"label": "questions"}))
    assert make_verdict(findings).headline.startswith("No verdict yet")

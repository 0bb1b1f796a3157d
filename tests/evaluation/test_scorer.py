import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llama_small.api import UserError, load
from llama_small.evaluation import scorer
from llama_small.evaluation.prefix_trees import Window, ancestor_mask, prefix_trees
from tests.support import logits_of, make_documents

CONTEXT = 64
# Each token is mixed with the one before it, past attention, and with the length of its sequence.
MIXING = """
import torch.nn.functional as F

def mix(model):
    hook = lambda module, inputs, x: x + F.pad(x, (0, 0, 1, -1)) + 1 / x.size(1)
    model.embed_tokens.register_forward_hook(hook)
"""


@pytest.fixture(scope="module")
def theirs(pretrained):
    """Encoding, and the surprisals of all ids but the first, by transformers."""
    tokenizer = AutoTokenizer.from_pretrained(pretrained / "best")
    model = AutoModelForCausalLM.from_pretrained(pretrained / "best")

    @torch.no_grad()
    def surprisals(ids):
        logits = model(torch.tensor([ids[:-1]])).logits[0]
        return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none").tolist()

    return lambda text: tokenizer(text).input_ids, surprisals


def short_texts():
    """Of many lengths, with common beginnings, one that begins another, and one that comes twice."""
    words = make_documents(1, sentences=60)[0].split()
    draw = random.Random(0)
    texts = [" ".join(words[: draw.randrange(5)] + draw.sample(words, draw.randint(1, 6))) for _ in range(40)]
    return [*texts, texts[3], texts[5] + " a", "naïve 猫\nThe"]


def test_scores_come_in_order_and_are_those_of_transformers(pretrained, theirs, monkeypatch):
    # Several chunks, batches and parts of the head.
    monkeypatch.setattr(scorer, "TEXTS_SORTED_AT_ONCE", 30)
    monkeypatch.setitem(scorer.MICRO_BATCH_TOKENS, "cpu", 600)
    monkeypatch.setattr(scorer, "chunk_logits", lambda device: 4 * 400 * 50)
    encode, surprisals = theirs
    texts = short_texts()
    for text, score in zip(texts, load(pretrained).score(texts), strict=True):
        expected = surprisals(encode(text))
        assert score.surprisals == pytest.approx(expected, abs=1e-4)
        assert score.logprob == pytest.approx(-sum(expected), abs=1e-3)
        assert "".join(score.tokens) == text and len(score.tokens) == len(expected)


def test_a_context_is_seen_and_not_scored(pretrained):
    model = load(pretrained)
    context, whole = model.score(["The baba", "The baba a, and 12"])
    rest = whole.surprisals[len(context.tokens) :]
    for_all = model.score([" a, and 12", ""], context="The baba")
    for_each = model.score(["a, and 12", "The baba"], context=["The baba ", ""])
    assert for_all[0].surprisals == pytest.approx(rest, abs=1e-4)
    assert (for_all[1].logprob, for_all[1].tokens) == (0, [])
    # The context's last space is part of the text's first token.
    assert for_each[0].surprisals == pytest.approx(rest, abs=1e-4)
    assert for_each[1].logprob == pytest.approx(context.logprob, abs=1e-4)


def test_the_context_slides_along_a_long_text_by_halves(pretrained, theirs, capsys):
    encode, surprisals = theirs
    text = make_documents(1, sentences=60)[0][:500]
    ids = encode(text)
    expected = surprisals(ids[: CONTEXT + 1])
    for start in range(CONTEXT + 1, len(ids), CONTEXT // 2):
        end = min(len(ids), start + CONTEXT // 2)
        expected += surprisals(ids[end - CONTEXT - 1 : end])[start - end :]
    assert len(ids) > 3 * CONTEXT
    assert load(pretrained).score(text)[0].surprisals == pytest.approx(expected, abs=1e-4)
    assert "context of 64 tokens slides" in capsys.readouterr().err


def test_a_variant_sees_each_text_alone(pretrained, theirs, tmp_path):
    (tmp_path / "idea.py").write_text(MIXING)
    encode, plain_surprisals = theirs
    texts = short_texts()[:8]
    for text, score in zip(texts, load(pretrained, variant="idea.py:mix").score(texts), strict=True):
        ids = encode(text)
        logits = logits_of(pretrained, ids[:-1], "idea.py:mix")
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")
        assert score.surprisals == pytest.approx(expected.tolist(), abs=1e-4)
        assert score.surprisals != pytest.approx(plain_surprisals(ids), abs=1e-2)


def test_bf16_is_used_only_on_request_and_is_close(pretrained):
    texts = short_texts()[:8]
    default, exact, rounded = (
        [score.logprob for score in load(pretrained, precision=precision).score(texts)]
        for precision in ("auto", "fp32", "bf16")
    )
    assert default == exact != rounded
    assert rounded == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize(
    ("texts", "context", "message"),
    [(["a", None], "", r"texts\[1\]"), (["a\ud800"], "", r"texts\[0\]"), (["a"], ["b", "c"], "2 contexts")],
)
def test_what_cannot_be_scored_is_named(pretrained, texts, context, message):
    with pytest.raises(UserError, match=message):
        load(pretrained).score(texts, context)


def test_a_tree_stores_a_beginning_once_and_shows_each_token_only_its_own_sequence():
    draw = random.Random(0)
    sequences = {tuple(draw.choices(range(3), k=draw.randint(1, 5))) for _ in range(30)}
    (tree,) = prefix_trees([Window(inputs, (0,)) for inputs in sequences], may_share=True)
    assert len(tree) == len({inputs[:length] for inputs in sequences for length in range(1, 6)})
    mask = ancestor_mask(torch.tensor([tree.positions]))[0, 0]
    for window, (last,) in tree.predictors.items():
        assert tuple(torch.tensor(tree.tokens)[mask[last]].tolist()) == window.inputs


@pytest.mark.parametrize(
    ("precision", "gain", "message"), [("fp16", "1e6", "fp16"), ("fp32", "nan", "diverged")]
)
def test_scores_that_are_not_numbers_are_refused(pretrained, tmp_path, precision, gain, message):
    (tmp_path / "idea.py").write_text(
        f"def spoil(model):\n    model.layers[0].input_layernorm.weight.data.fill_(float('{gain}'))\n"
    )
    (tmp_path / "a.txt").write_text("The a")
    model = load(pretrained, variant="idea.py:spoil", precision=precision)
    with pytest.raises(UserError, match=message):
        model.score("The a")
    with pytest.raises(UserError, match=message):
        model.evaluate("a.txt")

"""Training a lossless BPE model."""

import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from sentencepiece import SentencePieceTrainer

from llama_small.tokenizer.interface import SPACE
from llama_small.tokenizer.sentence_piece import SentencePiece

SMALLEST_DEFAULT_VOCAB_SIZE = 512
FEWEST_BYTES_PER_ENTRY = 500
RESERVED_TOKENS = 259  # <unk>, <s>, </s> and the 256 bytes
TRAINERS_OWN_MARK = "\u2585"  # It passes over any sentence that holds this.


def sample_bytes(vocab_size: int) -> int:
    """How much text to train on. More would cost time and barely change the tokens."""
    return min(max(2 << 20, 512 * vocab_size), 64 << 20)


def supported_vocab_size(passages: Sequence[str], largest: int) -> int:
    """With too little text for each token, a model memorizes the rare ones' contexts."""
    text_bytes = sum(len(passage.encode()) for passage in passages)
    vocab_size = largest
    while vocab_size > max(SMALLEST_DEFAULT_VOCAB_SIZE, text_bytes / FEWEST_BYTES_PER_ENTRY):
        vocab_size //= 2
    return vocab_size


def train_tokenizer(passages: Sequence[str], vocab_size: int) -> SentencePiece:
    """A model of `vocab_size` tokens, or fewer if the text has no more to offer."""
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=_sentences(passages, (vocab_size - RESERVED_TOKENS) * 3 // 4),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        # Together, these four make decoding give back the text.
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        # Without a token of its own, the mark for a space is spelled in bytes, and decodes as itself.
        required_chars=SPACE,
        split_digits=True,
        # Longer passages would be dropped without a word.
        max_sentence_length=1 << 20,
        # The count is stored in the model, whose bytes must not depend on the machine.
        num_threads=4,
        minloglevel=2,
    )
    return SentencePiece(model.getvalue())


def _sentences(passages: Sequence[str], room: int) -> Iterator[str]:
    """Each character seen takes a token. In a large script, the rarer ones must fall back to bytes."""
    counts = Counter("".join(passages))
    rare = "".join(character for character, _ in counts.most_common()[room:])
    left_out = re.compile(f"[{re.escape(rare + TRAINERS_OWN_MARK)}]")
    sentences = [part for passage in passages for part in left_out.split(passage) if part.strip("\r\n")]
    return iter(sentences or [" "])  # The trainer fails without a sentence, and takes line ends for none.

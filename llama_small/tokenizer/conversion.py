"""A SentencePiece model as a tokenizer.json that gives the same ids."""

import re
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as FastTokenizer

from llama_small.tokenizer.interface import SPACE

NEVER_MATCHED = -1e4  # a unigram score that keeps a literal "<s>" from matching its token
PieceType = ModelProto.SentencePiece.Type


def definition_of(proto: Any, bos_id: int, user_symbols: list[str]) -> str:
    fast = FastTokenizer(_model(proto, whole_words=bool(user_symbols)))
    if user_symbols:
        longest_first = "|".join(map(re.escape, sorted(user_symbols, key=len)[::-1]))
        fast.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
    fast.normalizer = _normalizer(proto.normalizer_spec)
    fast.decoder = _decoder(proto.normalizer_spec)
    bos = proto.pieces[bos_id].piece
    fast.post_processor = processors.TemplateProcessing(
        single=[bos, "$A"], pair=[bos, "$A", bos, "$B"], special_tokens=[(bos, bos_id)]
    )
    special = [p.piece for p in proto.pieces if p.type in (PieceType.CONTROL, PieceType.UNKNOWN)]
    fast.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    return str(fast.to_str())


def _model(proto: Any, whole_words: bool) -> Any:
    spec = proto.trainer_spec
    scores = {p.piece: p.score for p in proto.pieces if p.type in (PieceType.NORMAL, PieceType.USER_DEFINED)}
    if spec.model_type != TrainerSpec.BPE:
        scored = [(piece.piece, scores.get(piece.piece, NEVER_MATCHED)) for piece in proto.pieces]
        return models.Unigram(scored, unk_id=spec.unk_id, byte_fallback=spec.byte_fallback)
    ids = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in scores
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    # SentencePiece merges the leftmost of equal pairs, which grows the longest left token.
    merges.sort(key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))
    return models.BPE(
        ids,
        merges,
        unk_token=spec.unk_piece,
        fuse_unk=True,
        byte_fallback=spec.byte_fallback,
        ignore_merges=whole_words,
    )


def _normalizer(spec: Any) -> Any:
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])


def _decoder(spec: Any) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)

"""A SentencePiece model as a tokenizer.json that gives the same ids."""

import re
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as FastTokenizer

from llama_small.tokenizer.interface import SPACE

NEVER_MATCHED = -1e4  # a unigram score that keeps a literal "<s>" from matching its token
PieceType = ModelProto.SentencePiece.Type


def definition_of(proto: Any, bos_id: int) -> str:
    # SentencePiece matches a user's own symbols whole, before any merge.
    symbols = sorted((p.piece for p in proto.pieces if p.type == PieceType.USER_DEFINED), key=len)
    fast = FastTokenizer(_model(proto, whole_words=bool(symbols)))
    if symbols:
        longest_first = "|".join(map(re.escape, reversed(symbols)))
        fast.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
    fast.normalizer = _normalizer(proto.normalizer_spec)
    fast.decoder = space_decoder(proto.normalizer_spec.add_dummy_prefix)
    fast.post_processor = opening_with(proto.pieces[bos_id].piece, bos_id)
    special = [p.piece for p in proto.pieces if p.type in (PieceType.CONTROL, PieceType.UNKNOWN)]
    fast.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    return str(fast.to_str())


def opening_with(bos: str, bos_id: int) -> Any:
    return processors.TemplateProcessing(
        single=[bos, "$A"], pair=[bos, "$A", bos, "$B"], special_tokens=[(bos, bos_id)]
    )


def space_decoder(has_prefix_space: bool) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if has_prefix_space:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)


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

"""A model as a GGUF file, for llama.cpp."""

import dataclasses
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from llama_small import storage
from llama_small.config.architecture import Architecture
from llama_small.errors import UserError
from llama_small.file_names import BEST, FINAL
from llama_small.model.building import weights_of
from llama_small.model.llama import rope_frequencies
from llama_small.model_io.gguf_vocabulary import add_vocabulary
from llama_small.model_io.stored_model import StoredModel
from llama_small.model_io.writing import interleaved, stored_name
from llama_small.tokenizer.loading import as_json

TYPES = {
    "f32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}


def write_gguf(model: StoredModel, path: Path, type_name: str) -> None:
    if not model.is_plain:
        raise UserError(f"{model.name} doesn't run as a plain LLaMA here, and llama.cpp knows only those.")
    shape = model.architecture
    matrix_type, file_type = TYPES[type_name]
    writer = gguf.GGUFWriter(None, "llama")
    names = [name for name in Path(model.name).parts if name not in (BEST, FINAL)]
    writer.add_name(names[-1] if names else "llama_small")
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_architecture(writer, shape)
    add_vocabulary(writer, as_json(model.tokenizer), shape.vocab_size)

    their_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    for name, weight in weights_of(model.model()).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = interleaved(weight, shape.head_dim)  # llama.cpp rotates neighbouring channels.
        kind = matrix_type if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        if weight.size(-1) % gguf.GGML_QUANT_SIZES[kind][0]:  # Its rows don't fill whole blocks.
            kind = gguf.GGMLQuantizationType.F16
        data = gguf.quants.quantize(np.ascontiguousarray(weight.detach().float().numpy()), kind)
        writer.add_tensor(str(their_names.get_name(stored_name(name), [".weight"])), data, raw_dtype=kind)

    with storage.atomically(path) as aside:
        writer.write_header_to_file(aside)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _add_architecture(writer: Any, shape: Architecture) -> None:
    writer.add_vocab_size(shape.vocab_size)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.dim)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.hidden_dim)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    writer.add_rope_dimension_count(shape.head_dim)
    writer.add_rope_freq_base(shape.rope_theta)
    if shape.rope_scaling:
        unscaled = rope_frequencies(dataclasses.replace(shape, rope_scaling=None))
        writer.add_tensor("rope_freqs.weight", (unscaled / rope_frequencies(shape)).numpy())

"""An architecture to and from a Hugging Face config.json."""

import dataclasses
import re
from typing import Any

from llama_small.config import fields as parse
from llama_small.config.architecture import Architecture, RopeScaling
from llama_small.errors import UserError

# Our names for the fields, and theirs.
CONFIG_NAMES = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "hidden_dim": "intermediate_size",
    "seq_len": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
}
THEIR_DEFAULTS: dict[str, Any] = {
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "rope_theta": 10_000.0,
    "rms_norm_eps": 1e-6,
}
# Settings that leave a plain LLaMA at these values only. Any other one must be off.
PLAIN_VALUES: dict[str, list[Any]] = {
    "architectures": [["LlamaForCausalLM"], ["LLaMAForCausalLM"]],
    "hidden_act": ["silu", "swish"],
    "partial_rotary_factor": [1],
    "rope_type": ["default"],
}
WITHOUT_EFFECT = re.compile(
    r"_.*|.*_version|(bos|eos|pad|unk)_token_id|(torch_)?dtype|model_type|initializer_range|use_cache"
    r"|pretraining_tp|is_llama_config|transformers\.js_config|unsloth_fixed|max_sequence_length|return_dict"
    r"|id2label|label2id|tokenizer_class|output_(attentions|hidden_states)"
    # Older configs hold the defaults of generation too.
    r"|(max|min)_(length|new_tokens)|do_sample|temperature|top_[kp]|typical_p|num_(beams|beam_groups)"
    r"|(repetition|length|diversity)_penalty|num_return_sequences|early_stopping|no_repeat_ngram_size"
)
# The entry that marks a model as no plain LLaMA, and says what it is instead.
CHANGES = "llama_small"
# transformers fails on this type, and on this activation if it is told to load a LLaMA regardless.
NOT_A_LLAMA = {
    "architectures": ["LlamaSmallVariant"],
    "model_type": "llama_small",
    "hidden_act": "llama_small",
}
FIELDS_OF_A_LLAMA = (*CONFIG_NAMES, "rope_scaling", "earlier_context", "head_size")


def config_of(architecture: Architecture, changes: dict[str, Any]) -> dict[str, Any]:
    """`changes` say how the model differs from a plain LLaMA, if it does."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **{theirs: getattr(architecture, ours) for ours, theirs in CONFIG_NAMES.items()},
        "max_position_embeddings": architecture.context,
        "head_dim": architecture.head_dim,
        "hidden_act": "silu",
    }
    if architecture.rope_scaling:
        config["rope_scaling"] = {"rope_type": "llama3", **dataclasses.asdict(architecture.rope_scaling)}
    if changes:
        added = {name: value for name, value in vars(architecture).items() if name not in FIELDS_OF_A_LLAMA}
        config |= NOT_A_LLAMA | {CHANGES: changes | {"architecture": added}}
    return config


def architecture_of(config: dict[str, Any], model_name: str) -> Architecture:
    """Refuses whatever would make the model compute something other than ours does."""
    if CHANGES in config:
        plain = {name: value for name, value in config.items() if name not in (*NOT_A_LLAMA, CHANGES)}
        architecture = architecture_of(plain | {"model_type": "llama"}, model_name)
        added = config[CHANGES]["architecture"]
        if unknown := added.keys() - vars(architecture).keys():
            raise UserError(f"{model_name} was trained by edited code, whose models have {min(unknown)}.")
        return dataclasses.replace(architecture, **added)
    if (kind := config.get("model_type")) != "llama":
        raise UserError(f"{model_name} has model_type {kind!r}. Only LLaMA models ('llama') can be opened.")
    try:
        architecture, others = _read(config)
    except KeyError as error:
        raise UserError(f"the config.json of {model_name} lacks {error}.") from None
    except (ValueError, TypeError, UserError) as error:
        raise UserError(f"the config.json of {model_name} has a bad value: {error}") from None
    refused = [
        f"{name} = {value!r}"
        for name, value in others.items()
        if value and value not in PLAIN_VALUES.get(name, []) and not WITHOUT_EFFECT.fullmatch(name)
    ]
    if refused:
        raise UserError(f"{model_name} sets {', '.join(refused)}, which llama_small doesn't implement.")
    return architecture


def _read(config: dict[str, Any]) -> tuple[Architecture, dict[str, Any]]:
    """The architecture, and the settings that played no part in it."""
    values = THEIR_DEFAULTS | {name: value for name, value in config.items() if value is not None}
    values.setdefault("num_key_value_heads", values["num_attention_heads"])
    # transformers 5 has moved RoPE's settings into rope_parameters, and the oldest configs say "type".
    for group in ("rope_scaling", "rope_parameters"):
        for name, value in dict(values.pop(group, {})).items():
            values["rope_type" if name == "type" else name] = value
    scaling = None
    if values.get("rope_type") == "llama3":
        del values["rope_type"]
        scaling = RopeScaling(*(_positive(values.pop(f.name)) for f in dataclasses.fields(RopeScaling)))
    parsers = {"tie_embeddings": parse.switch, "rope_theta": parse.positive, "norm_eps": parse.positive}
    shape = {
        ours: parsers.get(ours, parse.count)(values.pop(theirs)) for ours, theirs in CONFIG_NAMES.items()
    }
    head_dim = values.pop("head_dim", None)
    if head_dim and head_dim * shape["heads"] != shape["dim"]:
        shape["head_size"] = parse.count(head_dim)
    return Architecture(**shape, rope_scaling=scaling), values


def _positive(value: Any) -> Any:
    """Keeps the type: transformers wants the factors as floats and the length as an integer."""
    return type(value)(parse.positive(value))

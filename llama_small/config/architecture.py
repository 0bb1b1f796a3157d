"""The shape of a LLaMA model, and the presets."""

from dataclasses import dataclass

from llama_small.errors import UserError


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    dim: int
    layers: int
    heads: int
    kv_heads: int
    hidden_dim: int
    seq_len: int
    tie_embeddings: bool = False
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        if self.dim % (2 * self.heads):
            raise UserError(
                f"--dim {self.dim} must be a multiple of twice --heads {self.heads}, "
                "because RoPE rotates each head's channels in pairs."
            )
        if self.heads % self.kv_heads:
            raise UserError(
                f"--kv-heads {self.kv_heads} must divide --heads {self.heads}: "
                f"choose from {divisors(self.heads)}."
            )

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads

    @property
    def block_weights(self) -> int:
        """Matrix entries in one block."""
        attention = 2 * self.dim * self.head_dim * (self.heads + self.kv_heads)
        return attention + 3 * self.dim * self.hidden_dim

    @property
    def parameters(self) -> int:
        tables = self.vocab_size * self.dim * (1 if self.tie_embeddings else 2)
        return tables + self.layers * (self.block_weights + 2 * self.dim) + self.dim

    def training_flops(self, scored_pieces: int | None = None) -> int:
        """Matrix FLOP to train on one token, when the head scores `scored_pieces` or else all."""
        head = (scored_pieces or self.vocab_size) * self.dim
        attention = 2 * self.seq_len * self.dim
        return 6 * (self.layers * (self.block_weights + attention) + head)


# Our names for the fields, and those of a Hugging Face config.json.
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

PRESETS = {
    "tiny": {"dim": 256, "layers": 4, "heads": 8, "kv_heads": 8, "hidden_dim": 512, "seq_len": 128},
    "small": {"dim": 512, "layers": 8, "heads": 8, "kv_heads": 8, "hidden_dim": 1408, "seq_len": 512},
    "base": {"dim": 768, "layers": 12, "heads": 12, "kv_heads": 12, "hidden_dim": 2048, "seq_len": 1024},
    "1b": {"dim": 2048, "layers": 22, "heads": 32, "kv_heads": 4, "hidden_dim": 5632, "seq_len": 2048},
}  # fmt: skip


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]

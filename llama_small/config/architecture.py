"""The shape of a LLaMA model, and the presets."""

from dataclasses import dataclass

from llama_small.errors import UserError


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's way to a longer context: slow rotations are made slower still."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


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
    rope_scaling: RopeScaling | None = None
    earlier_context: int | None = None  # that of the model which a run goes on training
    head_size: int | None = None  # where it isn't dim / heads

    def __post_init__(self) -> None:
        if self.head_size and self.head_size % 2:
            raise UserError(f"a head of {self.head_size} channels can't be rotated in pairs, as RoPE does.")
        if not self.head_size and self.dim % (2 * self.heads):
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
    def context(self) -> int:
        return max(self.seq_len, self.earlier_context or 0)

    @property
    def head_dim(self) -> int:
        return self.head_size or self.dim // self.heads

    @property
    def block_weights(self) -> int:
        """Matrix entries in one block."""
        attention = 2 * self.dim * self.head_dim * (self.heads + self.kv_heads)
        return attention + 3 * self.dim * self.hidden_dim

    @property
    def parameters(self) -> int:
        tables = self.vocab_size * self.dim * (1 if self.tie_embeddings else 2)
        return tables + self.layers * (self.block_weights + 2 * self.dim) + self.dim

    def training_flops(self, scored_tokens: int | None = None) -> int:
        """Matrix FLOP to train on one token, if the head scores `scored_tokens` of the vocabulary."""
        head = (scored_tokens or self.vocab_size) * self.dim
        attention = 2 * self.seq_len * self.heads * self.head_dim
        return 6 * (self.layers * (self.block_weights + attention) + head)


PRESETS = {
    "tiny": {"dim": 256, "layers": 4, "heads": 8, "kv_heads": 8, "hidden_dim": 512, "seq_len": 128},
    "small": {"dim": 512, "layers": 8, "heads": 8, "kv_heads": 8, "hidden_dim": 1408, "seq_len": 512},
    "base": {"dim": 768, "layers": 12, "heads": 12, "kv_heads": 12, "hidden_dim": 2048, "seq_len": 1024},
    "1b": {"dim": 2048, "layers": 22, "heads": 32, "kv_heads": 4, "hidden_dim": 5632, "seq_len": 2048},
}  # fmt: skip
# The default size of a trained tokenizer, where the corpus is large enough for it.
PRESET_VOCAB_SIZES = {"tiny": 4096, "small": 16384, "base": 32768, "1b": 32768}


# Each block's matrices, by the names that --lora-targets takes.
PROJECTIONS = {name: f"self_attn.{name}_proj" for name in "qkvo"} | {
    name: f"mlp.{name}_proj" for name in ("gate", "up", "down")
}


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]

"""Keys and values of the positions seen so far, kept between decoding steps."""

from torch import Tensor

from llama_small.config.architecture import Architecture


class LayerCache:
    def __init__(self, architecture: Architecture, batch_size: int, like: Tensor) -> None:
        shape = (batch_size, architecture.kv_heads, architecture.seq_len, architecture.head_dim)
        self.keys, self.values = like.new_empty(shape), like.new_empty(shape)
        self.length = 0

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append (batch, kv_heads, time, head_dim) and return everything held."""
        start, self.length = self.length, self.length + keys.size(2)
        self.keys[:, :, start : self.length] = keys
        self.values[:, :, start : self.length] = values
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]

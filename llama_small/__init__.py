"""Pretrain small LLaMA models from scratch."""

from llama_small.process import let_idle_threads_sleep

__version__ = "0.2.0.dev0"

# Here, since every command and the API pass through before they import torch.
let_idle_threads_sleep()

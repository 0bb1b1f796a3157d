"""Pretrain small LLaMA models from scratch."""

__version__ = "0.2.0.dev0"

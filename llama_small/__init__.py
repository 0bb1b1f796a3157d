"""Pretrain small LLaMA models from scratch."""

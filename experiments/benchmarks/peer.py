"""The peer: transformers' LLaMA under its Trainer, with the best settings that we know.

It starts from our token cache, and prints one line of JSON. `timing.py` sets its allocator.
"""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

# The best of the settings tried, by optimizer: see docs/performance.md.
ADAMW = {"lr": 2e-3, "warmup": 0.1}
MUON = {"lr": 0.01, "embedding_lr": 0.04, "head_lr": 3e-3, "warmup": 0.05}


class Rows(torch.utils.data.Dataset):
    def __init__(self, tokens: np.ndarray, seq_len: int) -> None:
        self.tokens, self.seq_len = tokens, seq_len

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.seq_len

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        window = torch.from_numpy(self.tokens[row * self.seq_len :][: self.seq_len + 1].astype(np.int64))
        # With shift_labels, every position has a target, as in our rows.
        return {"input_ids": window[:-1], "labels": window[1:], "shift_labels": window[1:]}


class Stopwatch(TrainerCallback):
    """The clock after each step. It stands still while the model is scored."""

    def __init__(self, validated_steps: list[int], score: Callable[[], float]) -> None:
        self.validated_steps, self.score, self.paused = validated_steps, score, 0.0
        self.step_times: list[float] = []
        self.val_losses: dict[int, float] = {}
        self.queued = torch.cuda.Event() if torch.cuda.is_available() else None

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        if self.queued:  # Waiting for the step before this one leaves the GPU with work to do.
            self.queued.synchronize()
            self.queued.record()
        self.step_times.append(time.time() - self.paused)
        if (step := len(self.step_times)) in self.validated_steps:
            self.val_losses[step] = self.score()
            self.paused = time.time() - self.step_times[-1]


class Together(torch.optim.Optimizer):
    """Several optimizers as the one that Trainer takes."""

    def __init__(self, *optimizers: torch.optim.Optimizer) -> None:
        self.optimizers = optimizers
        super().__init__([group for optimizer in optimizers for group in optimizer.param_groups], {})

    def step(self, closure: None = None) -> None:
        for optimizer in self.optimizers:
            optimizer.step()


def muon_with_adam(model: LlamaForCausalLM, rates: dict[str, float]) -> Together:
    matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    groups = [
        {"params": [model.model.embed_tokens.weight], "lr": rates["embedding_lr"]},
        {"params": [model.lm_head.weight], "lr": rates["head_lr"]},
        {"params": [weight for weight in model.parameters() if weight.ndim == 1], "lr": rates["lr"]},
    ]
    return Together(
        torch.optim.Muon(matrices, lr=rates["lr"], momentum=0.9),
        torch.optim.AdamW(groups, betas=(0.8, 0.95), weight_decay=0.0, fused=True),
    )


@torch.no_grad()
def validation_loss(model: LlamaForCausalLM, tokens: np.ndarray, seq_len: int, bf16: bool) -> float:
    """Over every token, in the rows that we validate on."""
    ids = torch.from_numpy(tokens.astype(np.int64)).to(model.device)
    padding = -(len(ids) - 1) % seq_len
    inputs = torch.nn.functional.pad(ids[:-1], (0, padding)).view(-1, seq_len)
    targets = torch.nn.functional.pad(ids[1:], (0, padding), value=-100).view(-1, seq_len)
    rows, total = max(1, 1024 // seq_len), 0.0
    for batch, wanted in zip(inputs.split(rows), targets.split(rows), strict=True):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
            logits = model.lm_head(model.model(batch).last_hidden_state).flatten(0, 1)
        total += float(torch.nn.functional.cross_entropy(logits.float(), wanted.flatten(), reduction="sum"))
    return total / (len(ids) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=json.loads, help="see `Workload.peer`")
    job = parser.parse_args().job
    config = LlamaConfig(**job["config"], use_cache=False)
    seq_len, rates = config.max_position_embeddings, (MUON if job["muon"] else ADAMW) | job.get("rates", {})
    torch.manual_seed(0)
    model = LlamaForCausalLM(config).to("cuda" if torch.cuda.is_available() else "cpu")
    validation = np.fromfile(job["validation"], job["token_type"])
    stopwatch = Stopwatch(
        job["validated_steps"], lambda: validation_loss(model, validation, seq_len, job["bf16"])
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            output_dir=folder,
            max_steps=job["steps"],
            per_device_train_batch_size=job["micro_batch_size"],
            gradient_accumulation_steps=job["batch_size"] // job["micro_batch_size"],
            learning_rate=rates["lr"],
            warmup_steps=math.ceil(rates["warmup"] * job["steps"]),
            lr_scheduler_type="linear",
            adam_beta2=0.95,
            weight_decay=0.1,
            optim="adamw_torch_fused",
            bf16=job["bf16"],
            use_cpu=not torch.cuda.is_available(),
            torch_compile=True,
            torch_compile_mode=job.get("compile_mode"),
            dataloader_num_workers=2 if torch.cuda.is_available() else 0,
            remove_unused_columns=False,
            dataloader_drop_last=True,
            save_strategy="no",
            logging_strategy="no",
            logging_nan_inf_filter=False,
            report_to="none",
            disable_tqdm=True,
        )
        Trainer(
            model,
            arguments,
            train_dataset=Rows(np.memmap(Path(job["training"]), job["token_type"], "r"), seq_len),
            optimizers=(muon_with_adam(model, rates) if job["muon"] else None, None),
            callbacks=[stopwatch],
        ).train()
    print(json.dumps({"step_times": stopwatch.step_times, "val_losses": stopwatch.val_losses}))


if __name__ == "__main__":
    main()

"""The flags whose meaning or default is another in fine-tuning than in pretraining."""

HELP = {
    "data": "examples in JSON or JSON Lines, or plain text: files, folders, globs or URLs",
    "seq_len": "most tokens in an example (default: 2048; for plain text the context, up to 1024)",
    "dropout": "after attention and the MLP (default: 0)",
    "epochs": "passes over the data (default: 1, or up to 5 on little data)",
    "time": "train for this long, such as 90s, 30m or 8h",
    "optimizer": "or NAME(parameters, lr) (default: adamw)",
    "scheduler": "shape of the learning rate, or NAME(progress) (default: linear)",
    "warmup": "steps (2000) or a share of the run (default: 3%)",
    "lr": "peak learning rate (default: 0.06 over the width, or 0.3 over it with --lora)",
    "table_lr_ratio": "with muon, scales the learning rates of the embedding and the head (default: 1)",
    "decay_fraction": "share of a wsd run spent decaying (default: 0.2)",
    "weight_decay": "decoupled weight decay (default: 0)",
    "head_decay": "with muon, how fast the head decays, as a multiple of the blocks' pace (default: 0)",
    "input_noise": "share of a text's input tokens that are replaced at random (default: 0)",
    "short_start": "share of the run that trains on a text's sequences cut into quarters (default: 0)",
    "beta1": "momentum (default: 0.9)",
    "beta2": "decay of the squared gradients (default: 0.99)",
    "clip": "largest gradient norm; 0 turns it off (default: 1)",
    "loss": "in training, or NAME(logits, targets); validation is exact (default: exact)",
    "batch_size": "examples in a step, over all processes (default: 16; for plain text, 4096 tokens)",
}

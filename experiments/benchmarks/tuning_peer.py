"""The peer in fine-tuning: transformers with PEFT, in our precision, on the examples of our first steps.

Each step's examples are sorted by length before they are padded into micro-batches. It prints JSON.
"""

import json
import sys
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

job = json.loads(sys.argv[1])
device = "cuda" if torch.cuda.is_available() else "cpu"
# Frozen weights need no fp32 copy. Trained ones do, or small updates are rounded away.
model = AutoModelForCausalLM.from_pretrained(
    job["model"], dtype=torch.bfloat16 if job["lora"] and job["bf16"] else torch.float32
)
if job["compile"]:  # One layer is compiled, for any length, and the others reuse its code.
    for layer in model.model.layers:
        layer.compile(dynamic=True)
if job["lora"]:
    model = get_peft_model(
        model, LoraConfig(r=16, lora_alpha=32, target_modules=[f"{name}_proj" for name in "qkvo"])
    )
model.to(device).train()
trained = [weight for weight in model.parameters() if weight.requires_grad]
optimizer, step_times = torch.optim.AdamW(trained, lr=1e-4, weight_decay=0.0, fused=True), []
with open(job["steps"]) as file:
    steps = json.load(file)
for examples in steps:
    examples.sort(key=lambda example: len(example[0]))
    scored = sum(label >= 0 for _, labels in examples for label in labels)
    for start in range(0, len(examples), job["rows"]):
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, filler).to(device)
            for rows, filler in zip(
                zip(*examples[start : start + job["rows"]], strict=True), (0, -100), strict=True
            )
        )
        with torch.autocast(device, torch.bfloat16, enabled=job["bf16"]):
            loss = model(
                ids, labels=labels, shift_labels=labels, num_items_in_batch=scored, use_cache=False
            ).loss
        loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    float(norm)  # Waits for a GPU.
    step_times.append(time.time())
print(json.dumps(step_times))

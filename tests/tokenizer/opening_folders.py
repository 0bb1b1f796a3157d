"""What transformers makes of model folders. As a script, it can run under another version of transformers."""

import json
import sys

import torch
import transformers

BATCH = ["The di", " two  spaces\né, 🙂 and more"]
CHAT = [{"role": "user", "content": "Say <x> twice"}]


def open_folder(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    padded = tokenizer(BATCH, padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = model(**padded).logits
    chat = None
    if tokenizer.chat_template:
        chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True)["input_ids"]
    return {
        "ids": [ids[mask == 1].tolist() for ids, mask in zip(*padded.values(), strict=True)],
        "texts": tokenizer.batch_decode(padded.input_ids, skip_special_tokens=True),
        "last_logits": logits[:, -1].tolist(),
        "chat": chat,
    }


if __name__ == "__main__":
    print(json.dumps([transformers.__version__, *map(open_folder, sys.argv[1:])]))

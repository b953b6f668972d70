"""Flan-T5 was trained in bfloat16, and its loss is NaN in float16. nancheck says where, and raises.

Needs `pip install transformers`, and downloads google/flan-t5-small (300 MB).
"""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import nancheck

NAME = "google/flan-t5-small"

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=torch.float32).to(device)
batch = AutoTokenizer.from_pretrained(NAME)(
    "translate English to German: The house is wonderful.",
    text_target="Das Haus ist wunderbar.",
    return_tensors="pt",
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scaler = torch.amp.GradScaler(device)

nancheck.install(model)

for step in range(3):
    optimizer.zero_grad()
    with torch.autocast(device, dtype=torch.float16):
        loss = model(**batch).loss
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(f"step {step}: loss {loss.item():.3f}")

"""What `transformers` makes of a model: tokens and logits for a text, and weights after three steps of AdamW."""

import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

source, text, output, *train = sys.argv[1:]
model, problems = AutoModelForCausalLM.from_pretrained(source, output_loading_info=True, attn_implementation="eager")
assert not problems["missing_keys"] and not problems["mismatched_keys"], problems
tokens = AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids
results = {"tokens": tokens.numpy(), "logits": model.eval()(tokens).logits.detach().numpy()}
if train:
    groups = [{"params": [w], "weight_decay": 0.1 if w.dim() > 1 else 0} for w in model.parameters()]
    optimizer, steps = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.99), eps=1e-5), []
    for _ in range(3):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        steps.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()])
        optimizer.step()
        optimizer.zero_grad()
    results |= {"steps": steps, "trained_logits": model(tokens).logits.detach().numpy()}
np.savez(output, **results)

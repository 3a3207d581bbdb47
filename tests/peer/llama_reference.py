"""For each folder, what `transformers` makes of it, and the same model as `transformers` saves it, in bfloat16."""

import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM

tokens = torch.from_numpy(np.load(sys.argv[1])).long()
for folder in sys.argv[2:]:
    model, problems = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(problems.values()), problems
    result = model.eval()(tokens, labels=tokens)
    result.loss.backward()
    found = {"logits": result.logits.detach(), "norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9)}
    model.bfloat16().save_pretrained(f"{folder}-saved", max_shard_size="20KB")
    rounded = AutoModelForCausalLM.from_pretrained(f"{folder}-saved", dtype=torch.float32)
    np.savez(f"{folder}.npz", **found, rounded=rounded(tokens).logits.detach())

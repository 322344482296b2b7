"""CNT on a small GPT-2 from Hugging Face's `transformers`, with a hint for each token."""

from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import dt_cnt

WORDS, LENGTH = 10, 8


def train(steps: int = 200) -> Any:
    """Train the model from random weights to count modulo WORDS."""
    sizes = {"vocab_size": WORDS, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
    net = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None))
    model = dt_cnt.add_cnt(net, num_targets=WORDS, method="cnt-plus", width=8)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(steps):
        text = (torch.randint(WORDS, (32, 1)) + torch.arange(LENGTH + 1)) % WORDS
        inputs, targets = text[:, :-1], text[:, 1:]  # each token's hint is a noisy next token
        model.set_progress(step / steps)
        logits = model(inputs, target=targets).logits
        torch.nn.functional.cross_entropy(logits.mT, targets).backward()
        optimiser.step()
        optimiser.zero_grad()
    return model.eval()


if __name__ == "__main__":
    print(train().generate(torch.tensor([[3, 4]]), max_new_tokens=6))

"""Train a stock GPT-2 from transformers on a grammar, and print its exact KL and its accuracy.

python examples/train_gpt2.py [STEPS [SAMPLES]]
"""

import sys

import torch
from tqdm import trange
from transformers import GPT2Config, GPT2LMHeadModel

from cfglab import batches, evaluate, grammar

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
samples = int(sys.argv[2]) if len(sys.argv) > 2 else 500

torch.manual_seed(0)
g = grammar.load("mini")
vocabulary = {"vocab_size": g.vocab_size, "bos_token_id": g.bos, "eos_token_id": g.eos}
size = {"n_positions": 32, "n_layer": 2, "n_head": 4, "n_embd": 64}
no_dropout = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}  # the data never repeats
model = GPT2LMHeadModel(GPT2Config(**vocabulary, **size, **no_dropout))

dataset = batches.GrammarDataset(g, context=32)
loader = iter(torch.utils.data.DataLoader(dataset, batch_size=16))
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.005, total_steps=steps)
for _ in trange(steps, leave=False):
    loss = model(**next(loader)).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()

result, _strings = evaluate.score(model, g, samples)
print(f"KL to the grammar: {result['kl']:.4f} nats per token")
print(f"accuracy: {evaluate.rate_text(result)}")

"""Sampling from a language model, a batch at a time.

A GPT uses its caches, so each new token costs one step. Any other callable from ids to logits is
given the whole prefix each time. Rows leave the batch as they end.

    rows, log_prob = generate(model, torch.full((100, 1), g.bos), g.eos, context=512)
"""

from collections.abc import Callable

import torch
from torch import Tensor

from model import GPT, Cache


@torch.no_grad()
def generate(
    model: Callable[[Tensor], Tensor],
    prompts: Tensor,
    eos: int,
    context: int,
    temperature: float = 1.0,
    generator: torch.Generator | None = None,
) -> tuple[list[Tensor], Tensor]:
    """Continue (batch, length) prompts until EOS, or until the model has read `context` tokens.

    Returns, on the CPU, each row with its prompt and its EOS, and the log probability with which
    its new tokens were drawn.
    """
    n, start = prompts.shape
    ids = torch.cat([prompts, prompts.new_zeros(n, context + 1 - start)], 1)
    lengths = prompts.new_full((n,), context + 1)
    log_prob = torch.zeros(n, device=ids.device)
    caches = [Cache(context) for _ in model.blocks] if isinstance(model, GPT) else []
    live = torch.arange(n, device=ids.device)
    for t in range(start, context + 1):
        if isinstance(model, GPT):
            logits = model(ids[live, caches[0].length : t], caches)[:, -1].float()
        else:
            logits = model(ids[live, :t])[:, -1].float()
        log_p = ((logits - logits.amax(1, keepdim=True)) / max(temperature, 1e-20)).log_softmax(1)
        token = torch.multinomial(log_p.exp(), 1, generator=generator)  # (live, 1)
        ids[live, t] = token[:, 0]
        log_prob[live] += log_p.gather(1, token)[:, 0]
        if (ended := token[:, 0] == eos).any():
            lengths[live[ended]] = t + 1
            if ended.all():
                break
            # The last rows fill the gaps that ended rows leave, so the others need not move.
            going = (~ended).nonzero()[:, 0]
            rows = torch.arange(len(going), device=ids.device)
            rows[ended[: len(going)]] = going[going >= len(going)]
            live = live[rows]
            for cache in caches:
                cache.keep(rows)
    return [row[:k] for row, k in zip(ids.cpu(), lengths.tolist(), strict=True)], log_prob.cpu()

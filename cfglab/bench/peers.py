"""Other libraries, set up to do the same work as ours. Each is imported only if it is used."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from cfglab.grammar import Grammar
from cfglab.model import ModelConfig


def genlm_next_token(g: Grammar) -> Callable[[np.ndarray], list[list[float]]]:
    """genlm-grammar's parser, as a function from a string to its next-token table."""
    from genlm.grammar import CFG, EOS, EarleyLM, Float

    symbols = [*g.terminals, *(f"<{name}>" for name in g.nonterminals)]
    rules = CFG(Float, symbols[g.start], set(g.terminals))
    for lhs, rhs, prob in g.rules:
        rules.add(prob, symbols[lhs], *(symbols[symbol] for symbol in rhs))
    peer = EarleyLM(rules)

    def peer_table(string: np.ndarray) -> list[list[float]]:
        peer.clear_cache()
        words = tuple(symbols[token] for token in string)
        rows = (peer.p_next(words[:length]) for length in range(len(words) + 1))
        return [[row[word] for word in (*g.terminals, EOS)] for row in rows]

    return peer_table


def nltk_accepts(g: Grammar) -> Callable[[np.ndarray], bool]:
    """NLTK's left-corner parser. It fills its chart, and is not asked for trees."""
    import nltk

    symbols = [*g.terminals, *(nltk.Nonterminal(name) for name in g.nonterminals)]
    rules = [
        nltk.Production(symbols[lhs], [symbols[symbol] for symbol in rhs])
        for lhs, rhs, _ in g.rules
    ]
    root = symbols[g.start]
    peer = nltk.LeftCornerChartParser(nltk.CFG(root, rules))

    def peer_accepts(string: np.ndarray) -> bool:
        if (string < 0).any():  # a word that the grammar lacks, at which NLTK would raise
            return False
        chart = peer.chart_parse([symbols[token] for token in string])
        whole_parses = chart.select(start=0, end=len(string), lhs=root, is_complete=True)
        return next(whole_parses, None) is not None

    return peer_accepts


class Transformer(nn.Module):
    """transformers' model of our attention type and size, without dropout: ids to logits."""

    model: Any

    def __init__(self, config: ModelConfig, g: Grammar) -> None:
        import transformers as hf

        super().__init__()
        size = {
            "vocab_size": g.vocab_size,
            "bos_token_id": g.bos,
            "eos_token_id": g.eos,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "hidden_size": config.dim,
            "max_position_embeddings": config.context,
        }
        self.head = None  # only DeBERTa comes without one
        if config.pos == "abs":
            gpt2 = hf.GPT2Config(**size, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
            self.model = hf.GPT2LMHeadModel(gpt2)
        elif config.pos == "rot":
            neox = hf.GPTNeoXConfig(**size, intermediate_size=4 * config.dim)
            self.model = hf.GPTNeoXForCausalLM(neox)
        else:
            deberta = hf.DebertaConfig(
                **size,
                intermediate_size=4 * config.dim,
                relative_attention=True,
                pos_att_type=["c2p", "p2c"],
                position_biased_input=False,
                hidden_dropout_prob=0.0,
                attention_probs_dropout_prob=0.0,
            )
            self.model = hf.DebertaModel(deberta)
            self.head = nn.Linear(config.dim, g.vocab_size)

    def forward(self, ids: Tensor) -> Tensor:
        if self.head is None:
            return self.model(ids, use_cache=False).logits
        rows, length = ids.shape
        causal_mask = ids.new_ones(rows, length, length).tril()
        encoded = self.model.encoder(self.model.embeddings(ids), causal_mask)
        return self.head(encoded.last_hidden_state)

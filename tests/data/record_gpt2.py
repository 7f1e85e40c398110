"""Records the GPT-2 of `transformers` on irregular weights, in gpt2.json.

Run it with a Python that has transformers and PyTorch: `python -m tests.data.record_gpt2`.
"""

import json
import math
from pathlib import Path

import numpy as np

TINY = {"vocab_size": 23, "n_positions": 16, "n_embd": 16, "n_layer": 3, "n_head": 2}
TINY |= {"bos_token_id": 0, "eos_token_id": 0}
CONFIGS = {
    "usual": TINY,
    "untied": TINY | {"tie_word_embeddings": False, "activation_function": "gelu", "n_inner": 24},
    "by_layer": TINY | {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"},
    "unscaled": TINY | {"scale_attn_weights": False, "layer_norm_epsilon": 0.1},
}


def weights(shapes):
    """A state dict. No library's generator decides it."""
    return {
        key: np.float32(np.sin((np.arange(math.prod(shape)) + seed) ** 2) / 2).reshape(shape)
        for seed, (key, shape) in enumerate(shapes.items())
    }


if __name__ == "__main__":
    import torch
    import transformers

    def logits(model):
        ids = (np.arange(16)[None] ** 3 + 1) % model.config.vocab_size
        return model.eval()(torch.tensor(ids)).logits[0, -1].tolist()

    recording = {"transformers": transformers.__version__}
    for name, config in CONFIGS.items():
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config))
        shapes = {key: list(x.shape) for key, x in model.named_parameters()}
        model.load_state_dict({key: torch.tensor(x) for key, x in weights(shapes).items()}, False)
        recording[name] = {"shapes": shapes, "logits": logits(model)}
    Path(__file__).with_name("gpt2.json").write_text(json.dumps(recording) + "\n")
    for name in ("distilbert/distilgpt2", "openai-community/gpt2"):
        published = logits(transformers.GPT2LMHeadModel.from_pretrained(name))
        print("For examples/finetune_lm.py:", name, [round(x, 4) for x in published[:4]])

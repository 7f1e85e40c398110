"""A GPT-2 with its tokenizer, from the Hugging Face Hub or a folder, and back into a folder."""

import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import gpt2
import haiku as hk
import jax
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file
from tokenizers import CompiledTokenizer, Tokenizer

WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")
BESIDE_THEM = (
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json"),
    *("merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
# The first logits for the last of `gpt2.probe`, in transformers.
TORCH_LOGITS = {
    "distilbert/distilgpt2": [-55.9474, -58.9352, -58.3611, -60.9616],
    "openai-community/gpt2": [-99.458, -100.5509, -101.7976, -103.6669],
}


class Pretrained(NamedTuple):
    folder: Path
    config: gpt2.Config
    params: hk.Params

    def encode(self, text: str) -> np.ndarray:
        ids = np.array(tokenizer_in(self.folder).encode(text, add_special_tokens=False).ids)
        if ids.max(initial=0) >= self.config.vocab_size:
            raise ValueError(f"{self.folder}: the tokenizer has tokens that the model lacks")
        return ids.astype(np.int32)

    def save(self, params: hk.Params, folder: Path) -> None:
        """Writes these params, in float32, with the rest of what `transformers` loads."""
        save_file(gpt2.to_torch(params), folder / WEIGHTS[0], metadata={"format": "pt"})
        keys = _keys_in(self.folder) | dict.fromkeys(("dtype", "torch_dtype"), "float32")
        keys |= {"architectures": ["GPT2LMHeadModel"]}
        (folder / "config.json").write_text(json.dumps(keys, indent=2))
        for file in (self.folder / name for name in BESIDE_THEM):
            if file.exists():
                shutil.copyfile(file, folder / file.name)


def load(name: str) -> Pretrained:
    """From the folder of that name, if there is one, and else from the Hub."""
    if Path(name).is_dir():
        folder = Path(name)
    elif Path(name).exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise ValueError(f"{name} is not a folder, nor a name for a model on the Hub")
    else:
        gpt2.Config.of(_keys_in(Path(snapshot_download(name, allow_patterns="config.json"))))
        folder = Path(snapshot_download(name, allow_patterns=[*WEIGHTS, *BESIDE_THEM]))
    config = gpt2.Config.of(_keys_in(folder))
    if not (files := [file for pattern in WEIGHTS for file in folder.glob(pattern)]):
        raise ValueError(f"{name} has no {WEIGHTS[0]}; save_pretrained in transformers writes one")
    weights = {key: x for file in files for key, x in load_file(file).items()}
    return Pretrained(folder, config, gpt2.from_torch(config, weights))


def check_logits(name: str, model: Pretrained) -> str:
    """Compares them with PyTorch's, where those are on record, and says how that went."""
    if not (expected := TORCH_LOGITS.get(name)):
        return f"{name} has no logits on record to compare with"
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(gpt2.gpt2(model.config).apply)(model.params, gpt2.probe(model.config))
    if not (apart := np.abs(logits[0, -1, : len(expected)] - np.array(expected)).max()) <= 1e-3:
        raise ValueError(f"{name} gives logits that are {apart:.1g} from those in PyTorch")
    return f"{name} gives PyTorch's logits, within {apart:.0e}"


def tokenizer_in(folder: Path) -> CompiledTokenizer:
    """From `tokenizer.json`, or from GPT-2's own two files, as older models have it."""
    if (file := folder / "tokenizer.json").exists():
        tokenizer = Tokenizer.from_file(file)
    elif not (folder / "vocab.json").exists():
        raise ValueError(f"{folder} has no tokenizer; write it there with its save_pretrained")
    else:
        vocab = json.loads((folder / "vocab.json").read_bytes())
        merges = (folder / "merges.txt").read_text("utf-8").splitlines()
        model = {"vocab": vocab, "merges": [x for x in merges if not x.startswith("#version")]}
        splitter = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        spec = {"version": "1.0", "model": {"type": "BPE", **model}, "pre_tokenizer": splitter}
        tokenizer = Tokenizer.from_str(json.dumps(spec))
        tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.truncation = tokenizer.padding = None
    return tokenizer.compile()


def _keys_in(folder: Path) -> dict:
    return json.loads((folder / "config.json").read_bytes())

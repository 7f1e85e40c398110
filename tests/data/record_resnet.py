"""Records timm's ResNet-18 on irregular weights, in timm_resnet.json.

Run it with a Python that has timm: `python tests/data/record_resnet.py`.
"""

import json
import math
from pathlib import Path

import numpy as np


def weights(shapes):
    """A state dict that keeps a signal's size. No library's generator decides it."""
    made = {}
    for seed, (key, shape) in enumerate(shapes.items()):
        size = math.prod(shape)
        # Repeated with a prime period, as 11 million sines would take a while.
        x = np.resize(np.float32(np.sin((np.arange(min(size, 10_007)) + seed) ** 2)), shape)
        if len(shape) > 1:
            x *= math.sqrt(2 * shape[0] / size)
        made[key] = 1 + x / 2 if len(shape) == 1 and key.endswith(("weight", "var")) else x
    return made


if __name__ == "__main__":
    import timm
    import torch

    image = np.sin(np.arange(64 * 64 * 3, dtype=float) ** 2).reshape(1, 64, 64, 3)
    image = torch.tensor(image, dtype=torch.float32).permute(0, 3, 1, 2)
    model = timm.create_model("resnet18", num_classes=10).eval()
    shapes = {key: list(x.shape) for key, x in model.state_dict().items() if x.ndim}
    model.load_state_dict({key: torch.tensor(x) for key, x in weights(shapes).items()}, False)
    recording = {"timm": timm.__version__, "shapes": shapes, "logits": model(image).tolist()}
    Path(__file__).with_name("timm_resnet.json").write_text(json.dumps(recording) + "\n")
    published = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    print("For examples/finetune.py:", [round(x, 5) for x in published(image)[0, :4].tolist()])

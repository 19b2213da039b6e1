"""Builds any exported cifar model as a PyTorch module. Import `load_model`, or run this file on images.

cifar export --output weights.safetensors
python pytorch_model.py weights.safetensors IMAGE...      # needs torch, safetensors, pillow and numpy
"""

import json
import sys
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn


class Network(nn.Module):
    """Maps N x 3 x size x size images, RGB from 0 to 1, to logits. `card` is the export's description."""

    def __init__(self, card: dict[str, Any], state: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.card = card
        for node in card["nodes"]:
            if name := node.get("conv"):
                out_channels, in_channels = state[f"{name}.weight"].shape[:2]
                kernel_size, stride, padding = node["window"]
                has_bias = f"{name}.bias" in state
                self.add_nested(name, nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=has_bias))
            if name := node.get("batch_norm"):
                self.add_nested(name, nn.BatchNorm2d(len(state[f"{name}.bias"])))
        class_count, feature_count = state["fc.weight"].shape
        self.fc = nn.Linear(feature_count, class_count, bias="fc.bias" in state)
        self.load_state_dict(state, strict=True)

    def add_nested(self, name: str, module: nn.Module) -> None:
        parent: nn.Module = self
        *path, leaf = name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = parent.get_submodule(part)
        parent.add_module(leaf, module)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        mean, std = (images.new_tensor(self.card[key]).view(3, 1, 1) for key in ["mean", "std"])
        maps = [(images - mean) / std]
        # A "bias" node needs no step here, since its convolution has added the bias.
        for node in self.card["nodes"]:
            x = maps[node["input"]]
            if name := node.get("conv") or node.get("batch_norm"):
                x = self.get_submodule(name)(x)
            if node.get("residual") is not None:
                x = x + maps[node["residual"]]
            if node.get("activation"):
                x = getattr(F, node["activation"])(x)
            if node.get("max_pool"):
                x = F.max_pool2d(x, *node["max_pool"])
            if node.get("subsample"):
                stride, channels = node["subsample"]
                x = F.pad(x[:, :, ::stride, ::stride], (0, 0, 0, 0, 0, channels - x.shape[1]))
            maps.append(x)
        x = maps[self.card["head"]["input"]]
        logits: torch.Tensor = self.fc(x.amax((2, 3)) if self.card["head"]["pool"] == "max" else x.mean((2, 3)))
        return logits

    def preprocess(self, image: Image.Image) -> torch.Tensor:
        """Resizes and crops as the model's training did."""
        steps, image = self.card["preprocessing"], ImageOps.exif_transpose(image).convert("RGB")
        stored_size, crop_size = steps["stored_size"], steps["crop_size"]
        width = height = stored_size
        if steps["resize"] == "crop":
            width, height = (stored_size * length // min(image.size) for length in image.size)
        image = image.resize((width, height), Image.Resampling[steps["filter"].upper()])
        left, top = (round((length - crop_size) / 2) for length in image.size)
        box = (left, top, left + crop_size, top + crop_size)
        resized = image.resize((self.card["size"],) * 2, Image.Resampling.BILINEAR, box)
        return torch.from_numpy(np.array(resized)).permute(2, 0, 1) / 255


def load_model(path: str) -> Network:
    with safe_open(path, "pt") as file:
        card = json.loads(file.metadata()["cifar_export"])
    return Network(card, load_file(path)).eval()


def main() -> None:
    model = load_model(sys.argv[1])
    for path in sys.argv[2:]:
        with torch.no_grad():
            logits = model(model.preprocess(Image.open(path))[None])[0]
        confidence, label = (logits / model.card["temperature"]).softmax(0).max(0)
        print(f"{model.card['classes'][label]}\t{confidence:.6f}\t{path}")


if __name__ == "__main__":
    main()

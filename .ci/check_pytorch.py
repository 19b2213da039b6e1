"""Loads exported state dicts with the real PyTorch and torchvision, and compares their answers with cifar's.

    pip install torch torchvision timm && python .ci/check_pytorch.py PATH_TO_CIFAR [PHOTOS]

With PHOTOS, a directory of JPEG photographs, it also downloads timm's weights and compares logits with timm's.

PyTorch is a download of several gigabytes, so .ci/run calls this only if $CIFAR_TORCH_PYTHON names an interpreter.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "examples"))
import pytorch_model  # noqa: E402

CIFAR = Path(sys.argv[1]).resolve()
LAYERS = """[model]
architecture = "custom"
layers = [
    {type = "conv", channels = 8, kernel_size = 5, bias = true}, {type = "activation", function = "gelu"},
    {type = "conv", channels = 12}, {type = "max_pool"}, {type = "batch_norm"}, {type = "activation"},
    {type = "residual", channels = 16}, {type = "max_pool", kernel_size = 4},
]"""


def run_cifar(arguments: str, check: bool = True) -> str:
    command = [str(CIFAR), *arguments.split(), "--quiet"]
    environment = {**os.environ, "CIFAR_KERNELS": "portable"} if arguments.startswith("predict") else None
    return subprocess.run(command, env=environment, check=check, stdout=subprocess.PIPE, text=True).stdout


def check_export(run: str, options: str) -> tuple[pytorch_model.Network, torch.Tensor]:
    """Returns the example's module and a batch, once its probabilities match those of `predict`."""
    # So short a run may learn nothing, which makes its exit status 1.
    run_cifar(f"train --data shapes --set data.fraction=0.05 --epochs 2 --backend cpu --run {run} {options}", False)
    run_cifar(f"export --run {run} --output {run}.safetensors")
    model = pytorch_model.load_model(f"{run}.safetensors")
    size, paths = model.card["size"], [f"{run}-{index}.png" for index in range(3)]
    for index, path in enumerate(paths):
        pixels = np.random.default_rng(index).integers(0, 256, (4, 4, 3), np.uint8)
        Image.fromarray(pixels).resize((size, size)).save(path)
    images = torch.stack([model.preprocess(Image.open(path)) for path in paths])
    lines = run_cifar(f"predict {' '.join(paths)} --run {run} --no-tta --top 5 --format jsonl").splitlines()
    ranks = [{rank["label"]: rank["confidence"] for rank in json.loads(line)["top"]} for line in lines]
    expected = torch.tensor([[rank[name] for name in model.card["classes"]] for rank in ranks])
    torch.testing.assert_close((model(images) / model.card["temperature"]).softmax(1), expected, atol=1e-4, rtol=1e-2)
    return model, images


def check_torchvision(name: str, size: int) -> None:
    run = f"{name}-{size}"
    model, images = check_export(run, f"--model {name} --size {size}")
    network = torchvision.models.get_model(name, num_classes=len(model.card["classes"]))
    if size <= 64:
        network.conv1, network.maxpool = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False), torch.nn.Identity()
    network.load_state_dict(load_file(f"{run}.safetensors"), strict=True)
    normalize = torchvision.transforms.Normalize(model.card["mean"], model.card["std"])
    torch.testing.assert_close(network.eval()(normalize(images)), model(images))


def check_timm(name: str, photos: Path) -> None:
    """Imports the weights unchanged, and applies timm's head to the embeddings."""
    unchanged = "--set train.freeze=backbone --set train.fit_head=false --epochs 0.01"
    for index, image in enumerate(np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), np.uint8)):
        class_directory = Path("noise", "train" if index < 6 else "val", str(index % 2))
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(class_directory / f"{index}.png")
    paths = sorted(photos.glob("**/*.jpg"))
    paths = paths[:: len(paths) // 12]
    run_cifar(f"train --data noise --init hf:timm/{name} --size 224 {unchanged} --backend cpu --run {name}", False)
    run_cifar(f"predict {' '.join(map(str, paths))} --run {name} --no-tta --embeddings {name}.npy")
    model = timm.create_model(f"hf_hub:timm/{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(Image.open(path).convert("RGB")) for path in paths]))
    actual = model.fc(torch.from_numpy(np.load(f"{name}.npy")))
    error = (actual - expected).norm() / (expected - expected.mean(1, keepdim=True)).norm()
    print(f"{name}: logits differ from timm's by {error:.1%}, and by at most {(actual - expected).abs().max():.3f}")
    # JPEG decoders and resizers differ by a grey level in some pixels.
    assert error < 0.03


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        photo_directories = [Path(path).resolve() for path in sys.argv[2:]]
        os.chdir(directory)
        Path("layers.toml").write_text(LAYERS)
        check_export("default", "")
        script = [sys.executable, pytorch_model.__file__, "default.safetensors", "default-0.png"]
        assert subprocess.check_output(script, text=True).endswith("default-0.png\n")
        check_export("residual", "--config best --set model.widths=[16,32]")
        check_export("custom", "--config layers.toml")
        for name in ["resnet20", "wrn-10-2"]:
            check_export(name, f"--model {name} --size 16")
        check_torchvision("resnet18", 16)
        check_torchvision("resnet34", 65)
        for photos in photo_directories:
            for name in ["resnet18.tv_in1k", "resnet34.a1_in1k"]:
                check_timm(name, photos)
    print("PyTorch and torchvision load the state dicts strictly, and agree with cifar.")


if __name__ == "__main__":
    main()

"""The PyTorch counterparts of cifar's ResNets, with ten classes."""

import torch
import torch.nn.functional as F
from torch import nn


def create_conv(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Module:
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)


def create_conv_norm(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> list[nn.Module]:
    return [create_conv(in_channels, out_channels, kernel_size, stride), nn.BatchNorm2d(out_channels)]


class Subsample(nn.Module):
    """He et al.'s parameter-free shortcut, which doubles the channels."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x[:, :, ::2, ::2]
        return torch.cat([x, torch.zeros_like(x)], 1)


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, has_projection: bool) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *create_conv_norm(in_channels, out_channels, 3, stride),
            nn.ReLU(inplace=True),
            *create_conv_norm(out_channels, out_channels, 3, 1),
        )
        shortcut = create_conv_norm(in_channels, out_channels, 1, stride) if has_projection else [Subsample()]
        self.shortcut = nn.Sequential(*(shortcut if stride > 1 else []))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.branch(x).add_(self.shortcut(x)), inplace=True)


class WideBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(in_channels)
        self.branch = nn.Sequential(
            *create_conv_norm(in_channels, out_channels, 3, stride),
            nn.ReLU(inplace=True),
            create_conv(out_channels, out_channels, 3, 1),
        )
        self.shortcut = create_conv(in_channels, out_channels, 1, stride) if in_channels != out_channels else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        activated = F.relu(self.norm(x), inplace=True)
        return self.branch(activated).add_(x if self.shortcut is None else self.shortcut(activated))


def list_blocks(in_channels: int, widths: list[int], block_counts: list[int]) -> list[tuple[int, int, int]]:
    """Each block's input channels, output channels and stride."""
    blocks = []
    for stage, (width, block_count) in enumerate(zip(widths, block_counts, strict=True)):
        blocks += [(in_channels, width, 2 if stage else 1), *[(width, width, 1)] * (block_count - 1)]
        in_channels = width
    return blocks


def create_network(name: str, size: int) -> nn.Module:
    """`name` is as for `cifar --model`. ResNet-18 and -34 take the ImageNet stem above a `size` of 64."""
    if name.startswith("wrn-"):
        depth, factor = map(int, name.split("-")[1:])
        blocks = list_blocks(16, [16 * factor, 32 * factor, 64 * factor], [(depth - 4) // 6] * 3)
        layers = [create_conv(3, 16, 3, 1), *(WideBlock(*block) for block in blocks)]
        layers += [nn.BatchNorm2d(64 * factor), nn.ReLU(inplace=True)]
    elif name in ["resnet18", "resnet34"]:
        blocks = list_blocks(64, [64, 128, 256, 512], [2, 2, 2, 2] if name == "resnet18" else [3, 4, 6, 3])
        layers = [*create_conv_norm(3, 64, *((7, 2) if size > 64 else (3, 1))), nn.ReLU(inplace=True)]
        layers += [nn.MaxPool2d(3, 2, 1)] if size > 64 else []
        layers += [BasicBlock(*block, has_projection=True) for block in blocks]
    else:
        blocks = list_blocks(16, [16, 32, 64], [(int(name.removeprefix("resnet")) - 2) // 6] * 3)
        layers = [*create_conv_norm(3, 16, 3, 1), nn.ReLU(inplace=True)]
        layers += [BasicBlock(*block, has_projection=False) for block in blocks]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(blocks[-1][1], 10))


def fold_batch_norms(network: nn.Module) -> None:
    """Merges each batch norm that directly follows a convolution into its weights, for inference."""
    for layers in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        for index in range(len(layers) - 1):
            if isinstance(layers[index], nn.Conv2d) and isinstance(layers[index + 1], nn.BatchNorm2d):
                layers[index] = nn.utils.fuse_conv_bn_eval(layers[index], layers[index + 1])
                layers[index + 1] = nn.Identity()
    network.to(memory_format=torch.channels_last)

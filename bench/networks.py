"""Reference networks in plain PyTorch, with the parameter names of their published checkpoints.

Each function returns a module in evaluation mode; with `pretrained=False` nothing is downloaded.
"""

from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def projection(inputs: int, outputs: int, stride: int) -> nn.Module:
    if (inputs, stride) == (outputs, 1):
        return nn.Identity()
    return nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, downsample: nn.Module | None = None) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.downsample = downsample or projection(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = torch.relu(self.bn1(self.conv1(x)))
        return torch.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        middle = outputs // 4
        self.conv1, self.bn1 = conv(inputs, middle, 1), nn.BatchNorm2d(middle)
        self.conv2, self.bn2 = conv(middle, middle, 3, stride), nn.BatchNorm2d(middle)
        self.conv3, self.bn3 = conv(middle, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample = projection(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = torch.relu(self.bn1(self.conv1(x)))
        y = torch.relu(self.bn2(self.conv2(y)))
        return torch.relu(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet(nn.Module):
    def __init__(self, block: type[BasicBlock | Bottleneck], depths: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(3, 64, 7, 2), nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        stages, inputs = [], 64
        for index, depth in enumerate(depths):
            outputs = width << index
            rest = (block(outputs, outputs, 1) for _ in range(depth - 1))
            stages.append(nn.Sequential(block(inputs, outputs, 2 if index else 1), *rest))
            inputs = outputs
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.global_pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(inputs, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(torch.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.global_pool(x).flatten(1))


class SeparableBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv_dw, self.bn1 = conv(inputs, inputs, 3, groups=inputs), nn.BatchNorm2d(inputs)
        self.conv_pw, self.bn2 = conv(inputs, outputs, 1), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv_pw(functional.relu6(self.bn1(self.conv_dw(x)))))


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        middle = 6 * inputs
        self.conv_pw, self.bn1 = conv(inputs, middle, 1), nn.BatchNorm2d(middle)
        self.conv_dw, self.bn2 = conv(middle, middle, 3, stride, middle), nn.BatchNorm2d(middle)
        self.conv_pwl, self.bn3 = conv(middle, outputs, 1), nn.BatchNorm2d(outputs)
        self.skip = (inputs, stride) == (outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = functional.relu6(self.bn1(self.conv_pw(x)))
        y = functional.relu6(self.bn2(self.conv_dw(y)))
        y = self.bn3(self.conv_pwl(y))
        return y + x if self.skip else y


class MobileNetV2(nn.Module):
    STAGES = ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    """Each stage's output channels, number of blocks, and first stride."""

    def __init__(self) -> None:
        super().__init__()
        self.conv_stem, self.bn1 = conv(3, 32, 3, 2), nn.BatchNorm2d(32)
        self.blocks, inputs = nn.Sequential(nn.Sequential(SeparableBlock(32, 16))), 16
        for outputs, depth, stride in self.STAGES:
            rest = (InvertedResidual(outputs, outputs, 1) for _ in range(depth - 1))
            self.blocks.append(nn.Sequential(InvertedResidual(inputs, outputs, stride), *rest))
            inputs = outputs
        self.conv_head, self.bn2 = conv(inputs, 1280, 1), nn.BatchNorm2d(1280)
        self.global_pool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(1280, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(functional.relu6(self.bn1(self.conv_stem(x))))
        x = functional.relu6(self.bn2(self.conv_head(x)))
        return self.classifier(self.global_pool(x).flatten(1))


class PaddedShortcut(nn.Module):
    """Halves the size and doubles the channels, without weights."""

    def forward(self, x: Tensor) -> Tensor:
        extra = x.shape[1] // 2
        return functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, extra, extra))


class ResNet20(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(3, 16, 3), nn.BatchNorm2d(16)
        stages = []
        for width in (16, 32, 64):
            first = BasicBlock(width // 2, width, 2, PaddedShortcut()) if stages else BasicBlock(16, 16, 1)
            stages.append(nn.Sequential(first, BasicBlock(width, width, 1), BasicBlock(width, width, 1)))
        self.layer1, self.layer2, self.layer3 = stages
        self.linear = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(torch.relu(self.bn1(self.conv1(x))))))
        return self.linear(x.mean((2, 3)))


class SentenceEmbedder(nn.Module):
    """A BERT encoder whose tokens are averaged, without the padding, to one vector of unit length."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        return functional.normalize((tokens * attention_mask[..., None]).sum(1))


def minilm() -> nn.Module:
    from transformers import AutoModel  # Slow to import, and only this network needs it.

    return SentenceEmbedder(AutoModel.from_pretrained(MINILM, add_pooling_layer=False)).eval()


def _published(module: nn.Module, repository: str, pretrained: bool) -> nn.Module:
    if pretrained:
        module.load_state_dict(load_file(hf_hub_download(repository, "model.safetensors")))
    return module.eval()


def resnet18(pretrained: bool = True) -> nn.Module:
    return _published(ResNet(BasicBlock, (2, 2, 2, 2), 64), "timm/resnet18.a1_in1k", pretrained)


def resnet50(pretrained: bool = True) -> nn.Module:
    return _published(ResNet(Bottleneck, (3, 4, 6, 3), 256), "timm/resnet50.a1_in1k", pretrained)


def mobilenetv2(pretrained: bool = True) -> nn.Module:
    return _published(MobileNetV2(), "timm/mobilenetv2_100.ra_in1k", pretrained)


def resnet20(data: Path | None = None) -> nn.Module:
    """Returns the CIFAR-10 ResNet-20, with the weights in the data folder if one is given."""
    module = ResNet20()
    if data is not None:
        (path,) = Path(data, "models", "cifar_resnet20").glob("*.safetensors")
        module.load_state_dict(load_file(path))
    return module.eval()

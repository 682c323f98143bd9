"""Prune a pretrained ResNet-18, convert and quantize it, and compare results, time and size.

Install the `examples` extra and run `python examples/pruned_resnet.py`. The first run downloads
timm's weights (Wightman et al., "ResNet strikes back", 2021) from the Hugging Face hub. Pruning
this hard costs accuracy until the model is fine-tuned: what agrees here is the pruned model before
and after `convert`, which gives a module to train and save, and `optimize`, which is for inference.
The int8 model is calibrated on random images, and compared on others; calibrate yours on real data.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.utils import prune

import skimconv as sc

REPOSITORY = "timm/resnet18.a1_in1k"


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu_()


class ResNet18(nn.Module):
    """Its attributes have the names that the checkpoint uses."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512), Block(512, 512))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def pretrained() -> ResNet18:
    from huggingface_hub import hf_hub_download

    model, path = ResNet18(), hf_hub_download(REPOSITORY, "model.safetensors")
    model.load_state_dict(safetensors.torch.load_file(path))
    return model


def prune_by_magnitude(model: ResNet18, zeros: float) -> None:
    """Every layer but the first, which is small and sensitive. int8 skips zeros in runs of four."""
    for layer in model.modules():
        if isinstance(layer, (nn.Conv2d, nn.Linear)) and layer is not model.conv1:
            sc.nn.prune_blocks(layer, zeros)
            prune.remove(layer, "weight")  # or the hook would slow the dense model down


def milliseconds(model: Callable[[Tensor], Tensor], x: Tensor, rounds: int) -> float:
    """The median time of a call, in the faster of the two layouts."""
    medians = []
    for layout in torch.contiguous_format, torch.channels_last:
        if isinstance(model, nn.Module):
            model.to(memory_format=layout)
        images, times = x.contiguous(memory_format=layout), []
        model(images)  # the first call compiles
        for _ in range(rounds):
            start = time.perf_counter()
            model(images)
            times.append(time.perf_counter() - start)
        medians.append(statistics.median(times))
    return 1e3 * min(medians)


@torch.no_grad()
def compare(model: ResNet18, zeros: float, x: Tensor, rounds: int = 7) -> float:
    """Prunes the model, and returns the largest difference over the largest logit."""
    prune_by_magnitude(model.eval(), zeros)
    converted, optimized = sc.convert(model), sc.optimize(model)
    expected, found = model(x), torch.stack([converted(x), optimized(x)])
    error = ((found - expected).abs().max() / expected.abs().max()).item()
    same = int((found.argmax(2) == expected.argmax(1)).all(0).sum())
    swapped = sum(
        isinstance(m, (sc.nn.PrunedConv, sc.nn.PrunedLinear)) for m in converted.modules()
    )
    print(f"{zeros:.0%} zeros: {swapped} layers swapped")
    print(f"same class for {same} of {len(x)} images; logits differ by {error:.1e} of the largest")
    for name, each in ("dense", model), ("converted", converted):
        megabytes = len(safetensors.torch.save(each.state_dict())) / 1e6
        print(f"{name:10} {milliseconds(each, x, rounds):7.1f} ms {megabytes:6.1f} MB saved")
    print(f"{'optimized':10} {milliseconds(optimized, x, rounds):7.1f} ms")
    return error


@torch.no_grad()
def save_in_int8(
    model: ResNet18, samples: Sequence[Tensor], x: Tensor, path: Path, rounds: int = 7
) -> float:
    """Returns the norm of the saved model's error over that of the float logits."""
    fast = sc.optimize(sc.quantize(model, samples))
    fast(x)  # a file holds what calls have captured
    sc.save(fast, path)

    loaded = sc.load(path)  # needs neither the class above nor torchao
    expected, found = model(x), loaded(x)
    error = ((found - expected).norm() / expected.norm()).item()
    same = int((found.argmax(1) == expected.argmax(1)).sum())
    megabytes = path.stat().st_size / 1e6
    print(f"{'int8':10} {milliseconds(loaded, x, rounds):7.1f} ms {megabytes:6.1f} MB in {path}")
    print(f"int8: same class for {same} of {len(x)} images; logits are {error:.2%} from float32's")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zeros", type=float, default=0.9, help="the share of weights to prune")
    parser.add_argument("--batch", type=int, default=8, help="random images in one call")
    parser.add_argument("--output", type=Path, default="int8.safetensors", help="the int8 file")
    options = parser.parse_args()
    torch.manual_seed(0)
    resnet, (images, *calibration) = pretrained(), torch.randn(5, options.batch, 3, 224, 224)
    compare(resnet, options.zeros, images)
    save_in_int8(resnet, calibration, images, options.output)

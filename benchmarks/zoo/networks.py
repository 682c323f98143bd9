"""Deployed networks as their own packages build them or their files hold them, and their inputs."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import skimconv as sc
from benchmarks.workloads.clips import Video
from benchmarks.workloads.masks import data_file

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
# Unlike each other, or a batch norm after global pooling would see no variance.
_SCENES = [
    (f"video/{clip}.mp4", start) for start in (200, 0, 100) for clip in ("indoor", "dashcam")
]


def pictures(shape: tuple[int, ...], count: int) -> Tensor:
    """Real frames from 0 to 1. A volume is consecutive frames."""
    channels, *depth, height, width = shape
    length = depth[0] if depth else 1
    clips = [
        Video(name, min(start, 200 - length), length).frames((height, width))
        for name, start in _SCENES[:count]
    ]
    volumes = torch.stack(clips).transpose(1, 2)[:, torch.arange(channels) % 3]
    return volumes.reshape(count, *shape).contiguous()


def standardised_pictures(shape: tuple[int, ...], count: int) -> Tensor:
    return (pictures(shape, count) - 0.45) / 0.225


def _bgr_pictures(shape: tuple[int, ...], count: int) -> Tensor:
    return pictures(shape, count).flip(1)


def _centred_pictures(shape: tuple[int, ...], count: int) -> Tensor:
    return (255 * pictures(shape, count) - 127) / 128


def noise(shape: tuple[int, ...], count: int) -> Tensor:
    return torch.randn(count, *shape, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class Network:
    title: str
    architecture: Callable[[], nn.Module]
    shape: tuple[int, ...] = (3, 224, 224)  # of the input, without its batch
    samples: Callable[[tuple[int, ...], int], Tensor] = standardised_pictures
    is_trained: bool = False
    gives_detections: bool = False  # as torchvision's detectors do: boxes, scores and labels
    onnx_name: str | None = None  # of the file in the data that it is loaded from

    @property
    def onnx_file(self) -> Path | None:
        return data_file(self.onnx_name) if self.onnx_name else None

    def build(self) -> nn.Module:
        """In evaluation mode, never called, and with the same weights every time."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = self.architecture().eval().requires_grad_(False)
            if not self.is_trained:
                _randomise_scales(model)
                self._calibrate(model)
        return model

    def inputs(self) -> tuple[Tensor, ...]:
        return (self.samples(self.shape, 1),)

    def _calibrate(self, model: nn.Module) -> None:
        twin = copy.deepcopy(model)  # a call may fill caches, such as YOLO's anchors
        norms = [module for module in twin.modules() if isinstance(module, _BATCH_NORMS)]
        for norm in norms:
            norm.train().momentum = 1.0
        if norms:
            twin(self.samples(self.shape, len(_SCENES)))
            model.load_state_dict(twin.state_dict())


def _randomise_scales(model: nn.Module) -> None:
    """Training starts from scales of one or of about zero, which would hide wrong results."""
    for name, parameter in model.named_parameters():
        if name.endswith(("gamma", "grn.weight")):
            parameter.uniform_(0.1, 0.3)
    for module in model.modules():
        if isinstance(module, _BATCH_NORMS) and module.affine:
            module.weight.uniform_(0.5, 1)
            module.bias.uniform_(-0.2, 0.4)


def _torchvision(name: str, **options: Any) -> nn.Module:
    from torchvision.models import get_model

    return get_model(name, weights=None, **options)


_on_backbone = partial(_torchvision, weights_backbone=None)


def _timm(name: str) -> nn.Module:
    from timm import create_model

    return create_model(name)


def _monai(name: str, **options: Any) -> nn.Module:
    from monai.networks import nets

    return getattr(nets, name)(**options)


def _segmenter(decoder: str, encoder: str) -> nn.Module:
    from segmentation_models_pytorch import create_model

    return create_model(decoder, encoder, encoder_weights=None)


def _yolo() -> nn.Module:
    from ultralytics.nn.tasks import DetectionModel

    return DetectionModel("yolov8n.yaml", verbose=False)


def _unet_3d() -> nn.Module:
    widths = {"in_channels": 1, "out_channels": 2, "channels": (16, 32, 64, 128)}
    return _monai("UNet", spatial_dims=3, strides=(2, 2, 2), num_res_units=2, **widths)


def _decoder() -> nn.Module:
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(32, 64, 128),
    ).decoder


def _detr() -> nn.Module:
    from transformers import DetrForObjectDetection

    return DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")


def _loaded(name: str) -> nn.Module:
    return sc.load_onnx(data_file(name))


def _from_onnx(
    title: str, name: str, shape: tuple[int, ...], samples: Callable[[tuple[int, ...], int], Tensor]
) -> Network:
    return Network(title, partial(_loaded, name), shape, samples, is_trained=True, onnx_name=name)


def _sub_pixel_upscaler() -> nn.Module:
    """Shi et al., 2016. No package here has it whole."""
    from monai.networks.blocks import SubpixelUpsample

    features = [nn.Conv2d(1, 64, 5, padding=2), nn.Tanh(), nn.Conv2d(64, 32, 3, padding=1)]
    return nn.Sequential(*features, nn.Tanh(), SubpixelUpsample(2, 32, 1, 3, apply_pad_pool=False))


class _SmallUNet(nn.Module):
    """Four convolutions, so that what lies between them weighs much."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU())
        self.coarse = nn.Sequential(
            nn.MaxPool2d(2),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        )
        self.head = nn.Sequential(nn.Conv2d(48, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 2, 1))

    def forward(self, x: Tensor) -> Any:
        fine = self.fine(x)
        return self.head(torch.cat([fine, self.coarse(fine)], 1))


SMALL_UNET = Network("Four-layer U-Net", _SmallUNet, (3, 432, 768))

NETWORKS: dict[str, Network] = {
    "yolo": Network("YOLOv8n", _yolo, (3, 384, 640), pictures),
    "ssdlite": Network(
        "SSDlite MobileNetV3",
        partial(_on_backbone, "ssdlite320_mobilenet_v3_large"),
        (3, 320, 320),
        pictures,
        gives_detections=True,
    ),
    "mobilenet": Network("MobileNetV3-Large", partial(_torchvision, "mobilenet_v3_large")),
    "efficientnet": Network("EfficientNet-B0", partial(_torchvision, "efficientnet_b0")),
    "convnext": Network("ConvNeXt-T", partial(_timm, "convnext_tiny")),
    "deeplab": Network(
        "DeepLabV3 ResNet-50", partial(_on_backbone, "deeplabv3_resnet50"), (3, 160, 256)
    ),
    "unet": Network("U-Net on ResNet-18", partial(_segmenter, "unet", "resnet18"), (3, 288, 512)),
    "unet3d": Network("3-D UNet", _unet_3d, (1, 64, 96, 96)),
    "decoder": Network("AutoencoderKL's decoder", _decoder, (4, 32, 48), noise),
    "detr": Network("DETR-R50", _detr, (3, 256, 448), is_trained=True),
    "fastestdet": _from_onnx("FastestDet", "models/fastestdet.onnx", (3, 352, 352), _bgr_pictures),
    "ultraface": _from_onnx(
        "UltraFace RFB-640", "models/ultraface_640.onnx", (3, 480, 640), _centred_pictures
    ),
}

# Other kinds of block, which count towards no target.
OTHERS: dict[str, Network] = {
    "shufflenet": Network("ShuffleNetV2", partial(_torchvision, "shufflenet_v2_x1_0")),
    "densenet": Network("DenseNet-121", partial(_torchvision, "densenet121")),
    "regnet": Network("RegNetY-400MF", partial(_torchvision, "regnet_y_400mf")),
    "googlenet": Network(
        "GoogLeNet", partial(_torchvision, "googlenet", aux_logits=False, init_weights=False)
    ),
    "squeezenet": Network("SqueezeNet 1.1", partial(_torchvision, "squeezenet1_1")),
    "resnext": Network("ResNeXt-50", partial(_torchvision, "resnext50_32x4d")),
    "lraspp": Network(
        "LR-ASPP MobileNetV3", partial(_on_backbone, "lraspp_mobilenet_v3_large"), (3, 288, 512)
    ),
    "convnextv2": Network("ConvNeXtV2-Atto", partial(_timm, "convnextv2_atto")),
    "ghostnet": Network("GhostNet", partial(_timm, "ghostnet_100")),
    "fpn": Network("FPN on ResNet-18", partial(_segmenter, "fpn", "resnet18"), (3, 288, 512)),
    "espcn": Network("ESPCN", _sub_pixel_upscaler, (1, 180, 320), pictures),
}

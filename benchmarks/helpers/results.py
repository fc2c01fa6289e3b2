"""A benchmark's results: a JSON list with one row for each layer or model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

DATA = Path(__file__).parents[1] / "data"
# The ways that a model's row may have beside "XLA" and "accelerate".
MIXED, CONV_FUSION = "compute_dtype", "XLA with conv fusion"
TITLES = {
    "resnet50": "ResNet-50",
    "resnet50_f32": "ResNet-50",
    "convnext_t": "ConvNeXt-T",
    "mobilenet_v2": "MobileNetV2",
    "unet2d": "2-D U-Net",
    "unet3d": "3-D U-Net",
    "unet3d_instance_norm": "3-D U-Net with instance norm",
    "vocoder": "Vocoder",
    "conformer": "Conformer modules",
    "equinox_autoencoder": "Autoencoder in Equinox",
    "equinox_diffusion_unet": "Diffusion U-Net in Equinox",
    "diffusion_unet": "Diffusion U-Net",
    "diffusion_unet_f32": "Diffusion U-Net",
    "diffusion_unet_film": "Diffusion U-Net with FiLM and dropout",
    "vae_decoder": "VAE decoder",
    "impala": "IMPALA encoder",
    "alphazero": "AlphaZero network",
    "world_model": "World model's autoencoder",
    "video_decoder": "Causal video decoder",
    "audio_decoder": "Audio decoder",
    "keras_xception": "Keras's Xception",
    "keras_efficientnet": "Keras's EfficientNet-B0",
    "diffusers_unet": "diffusers' Stable Diffusion U-Net",
    "diffusers_vae": "diffusers' Stable Diffusion VAE",
    "diffuse_unet": "diffuse-jax's U-Net with attention",
    "equimo_convnext": "Equimo's ConvNeXt-T",
    "pdequinox_resnet": "pdequinox's DilatedResNet",
    "pdequinox_unet": "pdequinox's U-Net",
    "haiku_resnet50": "Haiku's ResNet-50",
    "haiku_mobilenet": "Haiku's MobileNet",
}

Row = dict[str, Any]


def save(rows: Sequence[Row], path: Path) -> None:
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


def load(path: Path = DATA / "layers.json") -> list[Row]:
    return json.loads(path.read_text())


def by_name(path: Path) -> dict[str, Row]:
    """The rows of a file that may not exist yet."""
    return {row["name"]: row for row in load(path)} if path.exists() else {}


def update(row: Row, path: Path) -> None:
    """Puts it in the place of the file's row of that name, so that a run can be made in parts."""
    save([*(by_name(path) | {row["name"]: row}).values()], path)


def step_ms(row: Row, way: str) -> float:
    """A model's time in training, or else in inference."""
    return row[way].get("training_ms") or row[way]["inference_ms"]


def gain(row: Row, way: str = "accelerate") -> float:
    return step_ms(row, "XLA") / step_ms(row, way)


def speedup(row: Row, peer: str) -> float:
    """A layer's gain over the peer, with the three passes summed."""
    return sum(row[peer]["us"]) / sum(row["ours"]["us"])


def over_floor(row: Row, contender: str) -> float:
    return sum(row[contender]["us"]) / (3 * row["floor"])

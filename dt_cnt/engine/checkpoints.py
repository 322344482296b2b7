"""Checkpoints and model files. Both are written atomically, and neither can run code."""

import hashlib
import io
import json
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from dt_cnt.errors import UserError
from dt_cnt.files import atomic
from dt_cnt.upgrade import FORMAT_VERSION, check_version, has_checksum, upgraded

M = TypeVar("M", bound=nn.Module)


def save_checkpoint(path: Path, content: dict[str, Any]) -> None:
    # Written from memory, so that a full disk is an OSError and not torch's opaque RuntimeError.
    buffer = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION, **content}, buffer)
    with atomic(path) as temporary:
        temporary.write_bytes(buffer.getvalue())


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check the archive's CRCs
            intact = archive.testzip() is None
        content = torch.load(path, map_location="cpu", weights_only=True) if intact else None
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, ValueError):
        content = None
    if not isinstance(content, dict):
        raise UserError(f"{path} is damaged, or no dt-cnt checkpoint. Remove it to start again.")
    return upgraded("checkpoint", content, content.get("format_version"), path)


def checksum(weights: dict[str, Tensor], card: str) -> str:
    digest = hashlib.sha256(card.encode())
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save_model(path: Path, model: nn.Module, card: dict[str, Any]) -> None:
    """Save the weights, with the model card in the header and a checksum of both."""
    weights = {
        name: tensor.detach().to("cpu", copy=True).contiguous()
        for name, tensor in unwrapped(model).state_dict().items()
    }
    header = {"format_version": str(FORMAT_VERSION), "card": json.dumps(card)}
    header["sha256"] = checksum(weights, header["card"])
    with atomic(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(weights, header))


def load_model(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the weights, on the CPU, and the card."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") == "pt":  # as `transformers` marks its files
                raise UserError(
                    f"{path} is not a dt-cnt model. `dt-cnt import-policy` converts a "
                    "DecisionTransformerModel of transformers."
                )
            text = header.get("format_version", "")
            version = check_version(path, int(text) if text.isdecimal() else None)
            names = file.keys()
            weights = {name: file.get_tensor(name) for name in names}
        if has_checksum(version) and header["sha256"] != checksum(weights, header["card"]):
            raise UserError(
                f"{path} is damaged: its checksum does not match. Copy it again, or repeat the "
                "training command, which writes it from the checkpoint."
            )
        return weights, upgraded("card", json.loads(header["card"]), version, path)
    except (safetensors.SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise UserError(f"{path} is damaged: {error}.") from None


def load_weights(model: nn.Module, weights: dict[str, Tensor], path: Path) -> None:
    try:
        unwrapped(model).load_state_dict(weights)
    except RuntimeError as error:
        detail = str(error).splitlines()[-1].strip()[:200]
        raise UserError(f"The weights in {path} do not fit this model. {detail}") from None


def restore(
    build: Callable[[], M],
    weights: dict[str, Tensor],
    path: Path,
    device: torch.device,
    own: bool = False,
) -> M:
    """Build a model as its card describes it, and fill it with the weights."""
    if own:  # the user's model may hold tensors that no file has
        with torch.random.fork_rng([]):
            model = build()
        load_weights(model, weights, path)
        return model.to(device).eval()
    with torch.device("meta"):  # so a damaged card cannot make this allocate a huge model
        model = build()
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if shapes != {name: tensor.shape for name, tensor in weights.items()}:
        raise UserError(f"{path} is damaged: its weights do not fit its settings.")
    load_weights(model.to_empty(device=device), weights, path)
    return model.eval()


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside torch.compile's and DDP's wrappers, whose names prefix its keys."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = getattr(model, "_orig_mod", None)
    return model if inner is None else unwrapped(inner)

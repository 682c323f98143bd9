"""`quantize`: torchao calibrates and rounds. Nothing of it is imported before the first call."""

import importlib.util
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from skimconv.core import private
from skimconv.models.quantizing.exporting import exported
from skimconv.models.quantizing.norms import with_norms_hidden, with_norms_shown
from skimconv.models.quantizing.pickling import picklable
from skimconv.models.quantizing.plain import plain_copy
from skimconv.models.wrapper import Wrapper, check_is_evaluating

_ADVICE = {
    "list": ": of a DataLoader with labels, pass (x for x, _ in loader)",
    "ndarray": ": convert it with torch.from_numpy",
    "dict": ": give its values in the order of the model's parameters",
}


def quantize(model: nn.Module, samples: Iterable[Any]) -> nn.Module:
    """A copy of `model` in int8, for any of the three wrappers. Pruned weights stay zero.

    Args:
        model: In float32 and in evaluation mode. It is never changed.
        samples: Typical calls, from which torchao finds the range of each activation. Each is a
            tensor or a tuple of arguments. A lone tensor is one call.

    Raises:
        ValueError: `torch.export` cannot capture the model, or it has no layer to quantize.
        ImportError: The extra `skimconv[quantize]` is not installed, or its torchao does not
            work with this PyTorch.
    """
    _check_model(model)
    calls = _calls(samples)
    if (first := next(calls, None)) is None:
        raise ValueError("samples is empty, but must hold at least one call of the model")
    if importlib.util.find_spec("torchao") is None:
        raise ImportError('quantizing needs an extra: pip install "skimconv[quantize]"')
    try:
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        from skimconv.models.quantizing.annotation import BetweenLayers
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"the installed torchao does not work with PyTorch {torch.__version__} ({error}). "
            "Install the release that was made for it: torchao==0.13.0 for PyTorch 2.8, the "
            "oldest that can quantize"
        ) from error

    with torch.inference_mode(False), torch.no_grad():
        floats = with_norms_hidden(exported(plain_copy(model), first))
        observed = prepare_pt2e(floats, BetweenLayers())
        for arguments in itertools.chain([first], calls):
            observed(*arguments)
        result = picklable(with_norms_shown(convert_pt2e(observed)))
    # Anew, since torchao's refuses `eval`, and still holds the float weights.
    return fx.GraphModule(result, result.graph, f"Quantized{type(model).__name__}").eval()


def _check_model(model: object) -> None:
    if isinstance(model, Wrapper):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be the model itself: quantize that, and "
            "wrap the result"
        )
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    check_is_evaluating(model)
    for name, x in model.named_parameters():
        if x.is_floating_point() and x.dtype != torch.float32:
            raise TypeError(f"model.{name} is {x.dtype}, but must be float32: use model.float()")


def _calls(samples: object) -> Iterator[tuple[Any, ...]]:
    if not isinstance(samples, Iterable):
        raise TypeError(f"samples is a {type(samples).__name__}, but must be iterable")
    for number, sample in enumerate([samples] if isinstance(samples, Tensor) else samples):
        if not isinstance(sample, (Tensor, tuple)):
            kind = type(sample).__name__
            raise TypeError(
                f"sample {number} is a {kind}, but must be a tensor or a tuple of arguments"
                + _ADVICE.get(kind, "")
            )
        arguments = (sample,) if isinstance(sample, Tensor) else sample
        tensors = [each for each in private.tree_leaves(arguments) if isinstance(each, Tensor)]
        if not all(x.isfinite().all() for x in tensors):
            raise ValueError(f"sample {number} holds NaN or an infinity, but must be finite")
        # Copies, since a model may write to its inputs.
        yield private.tree_map_only(Tensor, lambda x: x.detach().clone(), arguments)

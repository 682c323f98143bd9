"""Convolution, its transpose and their gradients in float64 NumPy, one tap at a time.

This shares no code with the library. The arguments are those of `sc.conv` and
`sc.conv_transpose`, on batched tensors or arrays; the results are arrays.
"""

import numpy as np
import torch

_NUMPY_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def as_array(tensor):
    if isinstance(tensor, torch.Tensor):
        return tensor.detach().resolve_neg().double().cpu().numpy()
    return np.asarray(tensor, np.float64)


def per_axis(value, rank):
    entries = list(value) if isinstance(value, (tuple, list)) else [value]
    return entries * rank if len(entries) == 1 else entries


def padding_pairs(padding, sizes, windows, stride):
    """(before, after) for each axis."""
    pairs = []
    for entry, size, window, step in zip(
        per_axis(padding, len(sizes)), sizes, windows, stride, strict=True
    ):
        if entry == "same":
            outputs = -(-size // step)
            total = max((outputs - 1) * step + window - size, 0)
            pairs.append((total // 2, (total + 1) // 2))
        elif isinstance(entry, (tuple, list)):
            pairs.append(tuple(entry))
        else:
            pairs.append(({"valid": 0, "full": window - 1}.get(entry, entry),) * 2)
    return pairs


def active(mask, shape):
    """A mask of any accepted form as booleans of an output's `shape`."""
    if mask is None:
        return np.ones(shape, bool)
    flags = as_array(mask != 0) != 0
    return np.broadcast_to(flags[:, None] if flags.ndim == len(shape) - 1 else flags, shape)


class _Taps:
    """Connects a wide map to a narrow one: a padded input to the output, or the other way round."""

    def __init__(self, weight, stride, dilation, groups):
        self.weight, self.groups = as_array(weight), groups
        self.kernel = self.weight.shape[2:]
        self.rank = len(self.kernel)
        self.stride = np.array(per_axis(stride, self.rank))
        self.dilation = np.array(per_axis(dilation, self.rank))
        self.windows = (np.array(self.kernel) - 1) * self.dilation + 1

    def _grouped(self, array):
        """[N, C, *spatial] as [N, groups, C / groups, positions]."""
        batch, channels, *spatial = array.shape
        return array.reshape(batch, self.groups, channels // self.groups, np.prod(spatial))

    def _each(self, narrow_sizes):
        """Each tap, its weights by group, and the part of the wide map that it meets."""
        narrow, wide = self.weight.shape[:2]
        for tap in np.ndindex(*self.kernel):
            starts = tap * self.dilation
            where = map(slice, starts, starts + narrow_sizes * self.stride, self.stride)
            weights = self.weight[(..., *tap)].reshape(self.groups, narrow // self.groups, wide)
            yield tap, weights, (..., *where)

    def gather(self, wide, sizes):
        narrow = np.zeros((len(wide), len(self.weight), *sizes))
        for _, weights, where in self._each(sizes):
            part = np.einsum("gkc,ngcp->ngkp", weights, self._grouped(wide[where]))
            narrow += part.reshape(narrow.shape)
        return narrow

    def scatter(self, narrow, sizes):
        wide = np.zeros((len(narrow), self.weight.shape[1] * self.groups, *sizes))
        for _, weights, where in self._each(narrow.shape[2:]):
            part = np.einsum("gkc,ngkp->ngcp", weights, self._grouped(narrow))
            wide[where] += part.reshape(wide[where].shape)
        return wide

    def correlate(self, narrow, wide):
        total = np.zeros(self.weight.shape)
        for tap, _, where in self._each(narrow.shape[2:]):
            part = np.einsum("ngkp,ngcp->gkc", self._grouped(narrow), self._grouped(wide[where]))
            total[(..., *tap)] = part.reshape(total.shape[:2])
        return total


def _pad(array, pairs, mode="zeros"):
    return np.pad(array, [(0, 0), (0, 0), *pairs], _NUMPY_MODES[mode])


def _finish(y, bias, mask):
    if bias is not None:
        y = y + as_array(bias).reshape(-1, *[1] * (y.ndim - 2))
    return np.where(active(mask, y.shape), y, 0.0)


def _masked_with_bias_gradient(grad, mask):
    grad = _finish(as_array(grad), None, mask)
    return grad, grad.sum((0, *range(2, grad.ndim)))


def conv(
    x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, padding_mode="zeros", mask=None
):
    x, taps = as_array(x), _Taps(weight, stride, dilation, groups)
    padded = _pad(x, padding_pairs(padding, x.shape[2:], taps.windows, taps.stride), padding_mode)
    sizes = (padded.shape[2:] - taps.windows) // taps.stride + 1
    return _finish(taps.gather(padded, sizes), bias, mask)


def conv_gradients(
    grad, x, weight, stride=1, padding=0, dilation=1, groups=1, padding_mode="zeros", mask=None
):
    """The gradients of x, weight and bias."""
    x, taps = as_array(x), _Taps(weight, stride, dilation, groups)
    grad, grad_bias = _masked_with_bias_gradient(grad, mask)
    pairs = padding_pairs(padding, x.shape[2:], taps.windows, taps.stride)
    # Padding the elements' numbers tells where each padded cell came from; 0 is from nowhere.
    origins = _pad(np.arange(1, x.size + 1).reshape(x.shape), pairs, padding_mode)
    grad_x = np.zeros(1 + x.size)
    np.add.at(grad_x, origins, taps.scatter(grad, origins.shape[2:]))
    grad_weight = taps.correlate(grad, _pad(x, pairs, padding_mode))
    return grad_x[1:].reshape(x.shape), grad_weight, grad_bias


def _transposed_crop(taps, sizes, padding, output_padding):
    """The sizes of a map with room for all that is reached or kept, and the box that is kept."""
    upsampled = sizes * taps.stride
    reached = upsampled - taps.stride + taps.windows
    before, after = np.transpose(padding_pairs(padding, upsampled, taps.windows, taps.stride))
    kept = upsampled if padding == "same" else reached - before - after
    stops = before + kept + per_axis(output_padding, taps.rank)
    return np.maximum(reached, stops), (..., *map(slice, before, stops))


def conv_transpose(
    x, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1, mask=None
):
    x, taps = as_array(x), _Taps(weight, stride, dilation, groups)
    sizes, box = _transposed_crop(taps, x.shape[2:], padding, output_padding)
    return _finish(taps.scatter(x, sizes)[box], bias, mask)


def conv_transpose_gradients(
    grad, x, weight, stride=1, padding=0, output_padding=0, groups=1, dilation=1, mask=None
):
    """The gradients of x, weight and bias."""
    x, taps = as_array(x), _Taps(weight, stride, dilation, groups)
    grad, grad_bias = _masked_with_bias_gradient(grad, mask)
    sizes, box = _transposed_crop(taps, x.shape[2:], padding, output_padding)
    whole = np.zeros((*grad.shape[:2], *sizes))
    whole[box] = grad
    return taps.gather(whole, x.shape[2:]), taps.correlate(x, whole), grad_bias

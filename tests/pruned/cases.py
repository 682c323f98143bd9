"""A pruned convolution as data. Its operands are `x`, the weight's values and the bias."""

import dataclasses
import functools
import math

import numpy as np
import torch

import skimconv as sc
from support.cases import Case, case
from support.reference import as_array


@dataclasses.dataclass(frozen=True)
class PrunedCase(Case):
    density: float = 0.4
    seed: int = 0

    @property
    def weight_shape(self):
        return super().shapes[1]

    @functools.cached_property
    def indices(self):
        """In no order, so that a route which takes the values for sorted goes wrong."""
        count = math.prod(self.weight_shape)
        kept = math.ceil(self.density * count)
        flat = np.random.default_rng(self.seed).choice(count, kept, replace=False)
        return np.stack(np.unravel_index(flat, self.weight_shape))

    @functools.cached_property
    def weight(self):
        values = torch.zeros(self.indices.shape[1])
        return sc.PrunedWeight.from_coo(torch.as_tensor(self.indices), values, self.weight_shape)

    @property
    def shapes(self):
        x, _, bias = super().shapes
        return x, (self.indices.shape[1],), bias

    def dense(self, values):
        weight = np.zeros(self.weight_shape)
        weight[tuple(self.indices)] = as_array(values)
        return weight

    def run(self, x, values, bias=None, **more):
        return super().run(x, self.weight.to(values.device).with_values(values), bias, **more)

    def expected(self, x, values, bias=None, mask=None):
        return super().expected(x, self.dense(values), bias, mask)

    def expected_gradients(self, grad, x, values, mask=None):
        of_x, of_weight, of_bias = super().expected_gradients(grad, x, self.dense(values), mask)
        return of_x, of_weight[tuple(self.indices)], of_bias


def thinned(dense, density=0.4, seed=0):
    fields = (getattr(dense, field.name) for field in dataclasses.fields(Case))
    return PrunedCase(*fields, density, seed)


def pruned_case(*arguments, density=0.4, seed=0, **named):
    return thinned(case(*arguments, **named), density, seed)


LAYER = pruned_case((9, 10), (3, 3), 4, 6, padding=1)
REFLECTED = pruned_case(
    (6, 7), (3, 3), groups=2, stride=(1, 2), padding="same", padding_mode="reflect"
)
TRANSPOSED = pruned_case((4, 3), (3, 2), transposed=True, stride=2, padding=(1, 0))
# Its kernel is far larger than its input, so no backend densifies it.
HUGE = pruned_case((2, 3), (11, 12), 2, 3, padding="full", density=0.2)
KINDS = {"layer": LAYER, "reflected": REFLECTED, "transposed": TRANSPOSED, "huge": HUGE}

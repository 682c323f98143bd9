"""A convolution as data, and its comparison with the reference."""

import dataclasses
import functools
import math

import numpy as np
import torch

import skimconv as sc
from support import reference
from support.compare import assert_exact, is_evidence
from support.tensors import integers, random_mask


@dataclasses.dataclass(frozen=True)
class Case:
    """`inputs` and `outputs` count one group's channels. `options` go to the function as given."""

    spatial: tuple
    kernel: tuple
    inputs: int = 3
    outputs: int = 5
    groups: int = 1
    batch: int = 2
    transposed: bool = False
    options: dict = dataclasses.field(default_factory=dict)

    def __str__(self):
        sizes = ("x".join(map(str, each)) for each in (self.spatial, self.kernel))
        words = ["transposed"] * self.transposed + list(sizes)
        words += [f"{self.groups}x{self.inputs}to{self.outputs}"]
        return "-".join(words + [f"{name}={value}" for name, value in self.options.items()])

    @property
    def shapes(self):
        """Of x, weight and bias."""
        first, second = self.inputs, self.outputs
        if not self.transposed:
            first, second = second, first
        return (
            (self.batch, self.groups * self.inputs, *self.spatial),
            (self.groups * first, second, *self.kernel),
            (self.groups * self.outputs,),
        )

    @functools.cached_property
    def output_shape(self):
        return self.expected(*map(np.zeros, self.shapes)).shape

    @property
    def terms(self):
        """In the sum for one output, with the bias."""
        return self.inputs * math.prod(self.kernel) + 1

    def integers(self, dtype=torch.float32, most=3):
        return [integers(*shape, dtype=dtype, most=most) for shape in self.shapes]

    def randoms(self, dtype=torch.float32):
        return [torch.randn(shape, dtype=torch.float64).to(dtype) for shape in self.shapes]

    def mask(self, share=0.5):
        """A different one for each sample."""
        return random_mask(self.batch, *self.output_shape[2:], share=share)

    def run(self, x, weight, bias=None, **more):
        function = sc.conv_transpose if self.transposed else sc.conv
        return function(x, weight, bias, groups=self.groups, **self.options, **more)

    def expected(self, x, weight, bias=None, mask=None):
        function = reference.conv_transpose if self.transposed else reference.conv
        return function(x, weight, bias, groups=self.groups, mask=mask, **self.options)

    def gradients(self, grad, *operands, mask=None):
        leaves = [operand.detach().requires_grad_() for operand in operands]
        return torch.autograd.grad(self.run(*leaves, mask=mask), leaves, grad)

    def expected_gradients(self, grad, x, weight, mask=None):
        function = (
            reference.conv_transpose_gradients if self.transposed else reference.conv_gradients
        )
        return function(grad, x, weight, groups=self.groups, mask=mask, **self.options)

    def check(self, *operands, mask=None, out=None, require=None):
        """Compare exactly, on whole numbers unless `operands` are given, and return the result.

        A case whose computed values are mostly zero fails, or goes to `require` if that is given.
        """
        operands = operands or self.integers()
        expected = self.expected(*operands, mask=mask)
        active = reference.active(mask, expected.shape)
        (require or _require)(is_evidence(expected[active]))
        if out is not None:
            expected = np.where(active, expected, reference.as_array(out))
        y = self.run(*operands, mask=mask, out=out)
        assert y.dtype == operands[0].dtype
        assert out is None or y is out
        assert_exact(y, expected)
        return y

    def check_gradients(self, *operands, grad=None, mask=None, require=None):
        """The same for the gradients of `operands`."""
        operands = operands or self.integers()
        if grad is None:
            grad = integers(*self.output_shape, dtype=operands[0].dtype)
        expected = self.expected_gradients(grad, *operands[:2], mask=mask)
        (require or _require)(expected[0].any() and is_evidence(expected[1]))
        found = self.gradients(grad, *operands, mask=mask)
        for gradient, wanted in zip(found, expected[: len(operands)], strict=True):
            assert_exact(gradient, wanted)
        return found


def _require(is_strong):
    assert is_strong, "the expected values are mostly zero, which is weak evidence"


def case(spatial, kernel, inputs=3, outputs=5, *, groups=1, batch=2, transposed=False, **options):
    return Case(spatial, kernel, inputs, outputs, groups, batch, transposed, options)

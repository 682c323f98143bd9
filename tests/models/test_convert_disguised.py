"""`convert` on layers that are not what their class and today's weights suggest."""

import functools
import itertools
import random
import subprocess
import sys
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao.pruning import FakeSparsity
from torch.ao.pruning._experimental.pruner import FakeStructuredSparsity
from torch.nn.utils import parametrize, prune

import skimconv as sc
from models.checks import Mask, assert_same_results, assert_state, hooked, parametrized, removed

LAYERS = {
    "conv": lambda: removed(nn.Conv2d(8, 8, 3, padding=1)),
    "transposed": lambda: removed(nn.ConvTranspose2d(8, 8, 3)),
    "linear": lambda: removed(nn.Linear(7, 7)),
    "ours": lambda: removed(sc.nn.Conv2d(8, 8, 3)),
    "depthwise": lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8),
    "depthwise transposed": lambda: nn.ConvTranspose2d(8, 8, 3, groups=8),
}
each_layer = pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)


def cases(name, table):
    return pytest.mark.parametrize(name, table.values(), ids=table)


@pytest.fixture
def x():
    return torch.randn(2, 8, 6, 7)


def is_swapped(layer):
    return hasattr(layer, "pruned_weight") or "Depthwise" in type(layer).__name__


def assert_same_calls(converted, model, x):
    """Twice, since an edit may show only in the next call."""
    for _ in range(2):
        assert_same_results(converted, model, x)


def innermost_method(layer):
    return "_conv_forward" if isinstance(layer, nn.Conv2d) else "forward"


def doubled(method):
    @functools.wraps(method)
    def patch(*arguments):
        return 2 * method(*arguments)

    return patch


@each_layer
@pytest.mark.parametrize("place", ["method", "closure", "class", "parametrized class"])
def test_a_patched_method_still_runs_and_on_the_copys_weights(build, place, x, monkeypatch):
    layer = build()
    name = innermost_method(layer)
    patch = doubled(getattr(type(layer), name))
    if place == "parametrized class":
        parametrized(layer)
    if place == "method":
        setattr(layer, name, types.MethodType(patch, layer))
    elif place == "closure":
        setattr(layer, name, doubled(getattr(layer, name)))
    else:
        monkeypatch.setattr(type(layer), name, patch, raising=False)
    converted = sc.convert(layer)
    assert_same_results(converted, layer, x)
    torch.testing.assert_close(converted.bias.grad, layer.bias.grad, rtol=1e-4, atol=1e-4)


@each_layer
def test_a_patched_call_or_weight_on_the_class(build, x, monkeypatch):
    layer = build()
    negated = property(lambda self: -self._parameters["weight"])
    for name, patch in ("__call__", doubled(nn.Module.__call__)), ("weight", negated):
        with monkeypatch.context() as context:
            context.setattr(type(layer), name, patch, raising=False)
            assert_same_results(sc.convert(layer), layer, x)


@each_layer
def test_a_patched_function(build, x, monkeypatch):
    for name in "conv2d", "conv_transpose2d", "linear":
        monkeypatch.setattr(F, name, doubled(getattr(F, name)))
    layer = build()
    with sc.backend("llvm"):
        assert_same_results(sc.convert(layer), layer, x)


def test_a_class_patched_before_the_import():
    program = """
import functools, torch
old = torch.nn.Conv2d._conv_forward
torch.nn.Conv2d._conv_forward = functools.wraps(old)(lambda *arguments: -old(*arguments))
import skimconv as sc
for groups in 1, 8:
    layer = torch.nn.Conv2d(8, 8, 3, groups=groups)
    layer.weight.data[1:] = 0
    assert type(sc.convert(layer)) is torch.nn.Conv2d
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@each_layer
def test_a_patch_that_no_call_runs_is_no_obstacle(build, monkeypatch):
    layer = build()
    monkeypatch.setattr(type(layer), "reset_parameters", lambda self: None)
    layer.activation = torch.relu
    assert is_swapped(sc.convert(layer))


@each_layer
def test_a_weight_of_a_subclass_may_redefine_any_operation(build):
    class Own(torch.Tensor):
        def __deepcopy__(self, memo):
            return nn.Parameter(self.detach().clone())

    layer = build()
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Own))
    assert not is_swapped(sc.convert(layer))


def halve(tensor):
    tensor.data *= 0.5


def through_a_local(module, *_):
    rows = module.weight.detach().flatten(1)
    rows[0] = 1


def through_the_parameters(module, *_):
    for parameter in module.parameters():
        parameter.data += 0.1


def assigning(module, *_):
    module.weight.data = module.weight.data.sign()


class Constraint:
    name = "weight"

    def __call__(self, module, *_):
        getattr(module, self.name).data.clamp_(min=0)


def without_source(body="module.weight.data.neg_()"):
    space = {"nn": nn, "F": F}
    exec(f"def hook(module, *_):\n    {body}", space)
    return space["hook"]


EDITS = {
    "in place": lambda module, *_: (module.weight.data.mul_(0.5), None)[1],
    "init": lambda module, *_: (nn.init.ones_(module.weight), None)[1],
    "out": lambda module, *_: (torch.abs(module.weight.data, out=module.weight.data), None)[1],
    "helper": lambda module, *_: halve(module.weight),
    "assignment": assigning,
    "local": through_a_local,
    "parameters": through_the_parameters,
    "object": Constraint(),
    "partial": functools.partial(assigning),
    "decorated": torch.no_grad()(assigning),
    "inplace": lambda module, *_: (F.relu(module.weight.data, inplace=True), None)[1],
    "no source": without_source(),
}


@cases("edit", EDITS)
@pytest.mark.parametrize("name", ["conv", "linear", "depthwise transposed"])
def test_a_hook_that_edits_the_weight(name, edit, x):
    layer = LAYERS[name]()
    layer.register_forward_pre_hook(edit)
    assert_same_calls(sc.convert(layer), layer, x)


def test_hooks_of_a_parent_and_of_all_modules(x):
    model = nn.Sequential(LAYERS["conv"]())
    with model.register_forward_pre_hook(lambda parent, _: halve(parent[0].weight)):
        assert_same_calls(sc.convert(model), model, x)
    with nn.modules.module.register_module_forward_pre_hook(assigning):
        assert_same_calls(sc.convert(model[0]), model[0], x)
    assert is_swapped(sc.convert(model)[0])


def test_a_hook_that_reads_what_a_pruned_layer_lacks(x):
    masked, trained = hooked(nn.Conv2d(8, 8, 3)), LAYERS["conv"]()
    masked.register_forward_hook(lambda m, _, y: y * m.weight_mask.mean())
    trained.register_forward_hook(lambda m, _, y: y if m.weight.grad is None else -y)
    for layer in masked, trained:
        assert_same_calls(sc.convert(layer), layer, x)


def test_a_hook_that_edits_the_original_is_reported():
    layer = LAYERS["conv"]()
    layer.register_forward_pre_hook(lambda *_: halve(layer.weight))
    with pytest.warns(UserWarning, match='a hook of layer "0" may edit a weight'):
        sc.convert(nn.Sequential(layer))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = LAYERS["conv"](), nn.Sequential(LAYERS["conv"]())

    def forward(self, x):
        self.prepare()
        y = self.first(x.to(self.first.weight.dtype))
        y += F.conv2d(x, self.first.weight.flip(0), padding=1).relu_()
        return self.rest(y)

    def prepare(self):
        pass

    def initialise(self):
        nn.init.zeros_(self.first.weight)


class Renormalising(Pair):
    def prepare(self):
        self.rest[0].weight.data = self.rest[0].weight.data.renorm(2, 0, 0.1)


class Looping(Pair):
    def prepare(self):
        for layer in self.first, *self.rest:
            halve(layer.weight)


class Asking(Pair):
    def forward(self, x):
        return super().forward(-x if isinstance(self.first, nn.Conv2d) else x)


class Holding(Pair):
    def __init__(self):
        super().__init__()
        self.kept = [self.first.weight]
        self.register_buffer("last_filter", self.rest[0].weight.data[-1])

    def prepare(self):
        halve(self.kept[0])
        self.last_filter += 1


class Freezing(Pair):
    def prepare(self):
        for parameter in self.first.parameters():
            parameter.requires_grad = False
        self.rest[0].weight.requires_grad_(False)


class NamedLikeATensorMethod(Pair):
    def prepare(self):
        self.clip()

    def clip(self):
        self.first.weight.data.clamp_(min=0)


class Delegating(Pair):
    def __init__(self):
        super().__init__()
        self.constraint = Constraint()

    def prepare(self):
        self.constraint(self.first)


@pytest.mark.parametrize(
    ("kind", "swapped"),
    [
        (Pair, [True, True]),
        (Renormalising, [True, False]),
        (Looping, [False, False]),
        (Asking, [False, True]),
        (Holding, [False, False]),
        (Freezing, [True, False]),
        (NamedLikeATensorMethod, [False, True]),
        (Delegating, [False, False]),
    ],
)
def test_a_parent_keeps_dense_only_what_it_needs(kind, swapped, x):
    model = kind()
    converted = sc.convert(model)
    assert [is_swapped(converted.first), is_swapped(converted.rest[0])] == swapped
    assert_same_calls(converted, model, x)


KINDS = nn.Conv2d, nn.Linear


def matches(layer):
    match layer:
        case nn.Conv2d():
            return True
    return False


CLASS_TESTS = {
    "global": lambda layer: isinstance(layer, KINDS),
    "base": lambda layer: isinstance(layer, nn.modules.conv._ConvNd),
    "attribute": lambda layer: layer.__class__ is nn.Conv2d,
    "match": matches,
}


@cases("is_convolution", CLASS_TESTS)
def test_a_parent_that_tests_a_class_in_another_spelling(is_convolution, x):
    class Parent(nn.Sequential):
        def forward(self, x):
            return self[0](-x if is_convolution(self[0]) else x)

    model = Parent(LAYERS["conv"]())
    assert_same_calls(sc.convert(model), model, x)


@pytest.mark.parametrize(
    ("body", "swapped"),
    [
        ("module.kind = module.weight.dtype, next(module.parameters()).device", True),
        ("module.seen = F.conv2d(_[0][0], module.weight)", True),
        ("module.weight = nn.Parameter(-module.weight)", False),
        ("w = module.weight.detach(); w *= 2", False),
        ("module.weight.detach()[0] = 1", False),
        ("F.relu(module.weight.detach(), inplace=True)", False),
        ("[each.zero_() for each in module.weight.detach()]", False),
        ("module.is_dense = isinstance(module, nn.Conv2d)", False),
    ],
)
def test_code_without_source_may_read_a_weight(body, swapped):
    layer = LAYERS["conv"]()
    layer.register_forward_pre_hook(without_source(body))
    assert is_swapped(sc.convert(layer)) == swapped


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no torch.jit.script")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model_is_copied(x):
    model = torch.jit.script(nn.Sequential(LAYERS["conv"]()))
    assert torch.equal(sc.convert(model)(x), model(x))


def test_a_method_of_a_child_that_only_its_parent_calls():
    class Block(nn.Sequential):
        def constrain(self):
            self[0].weight.data.clamp_(min=0)

    class Network(nn.Sequential):
        def forward(self, x):
            self[0].constrain()
            return super().forward(x)

    assert is_swapped(sc.convert(Block(LAYERS["conv"]()))[0])
    assert not is_swapped(sc.convert(Network(Block(LAYERS["conv"]())))[0][0])


def test_weights_side_by_side_in_one_buffer_are_not_shared():
    model = Pair()
    flat = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(flat, model.parameters())
    assert is_swapped(sc.convert(model).first)


class Step(Mask):
    def __init__(self, mask, function):
        super().__init__(mask)
        self.function, self.calls = function, 0
        self.register_buffer("count", torch.zeros(()))

    def forward(self, weight):
        return self.function(self, weight)


def counting(step, w):
    step.calls += 1
    return w * step.mask if step.calls < 100 else w


def counting_in_a_buffer(step, w):
    step.count.data += 1
    return w * step.mask if step.count < 100 else w


def zeroing(step, w):
    w = w.clone()
    w[step.mask == 0] = 0
    return w


MASKS = {
    "product": lambda s, w: s.mask.to(w) * w,
    "fill": lambda s, w: w.masked_fill(s.mask == 0, 0),
    "where": lambda s, w: torch.where(s.mask.bool(), w, torch.zeros_like(w)),
    "index": zeroing,
    "views": lambda s, w: (w.flatten(1) * s.mask.flatten(1)).view_as(w),
    "two masks": lambda s, w: (w * s.mask).tril(),
}
LOOK_ALIKES = {
    "in training": lambda s, w: w if s.training else w * s.mask,
    "with gradients": lambda s, w: w * s.mask if torch.is_grad_enabled() else w,
    "rare dropout": lambda s, w: F.dropout(w * s.mask, 1e-9, s.training),
    "python's random": lambda s, w: w * s.mask if random.random() < 2 else w,
    "counter": counting,
    "buffer": counting_in_a_buffer,
    "iterator": functools.partial(lambda c, s, w: w * s.mask * (next(c) < 100), itertools.count()),
    "clamp": lambda s, w: (w * s.mask).clamp(-50, 50),
    "threshold": lambda s, w: w * (s.mask * (w.abs() < 50)),
    "branch": lambda s, w: w * s.mask if w.norm() < 1e6 else w,
    "straight through": lambda s, w: w + (w * s.mask - w).detach(),
    "frozen": lambda s, w: w.detach() * s.mask,
    "rounding": lambda s, w: (w * s.mask).half().float(),
    "learned": functools.partial(lambda p, s, w: w * s.mask * p, nn.Parameter(torch.ones(()))),
}


def with_step(function):
    layer = nn.Conv2d(8, 8, 3).eval()
    layer.weight.data = layer.weight.data.half().float()
    mask = (torch.rand(layer.weight.shape) < 0.2).float()
    return parametrize.register_parametrization(layer, "weight", Step(mask, function))


@cases("function", MASKS)
def test_a_fixed_mask_in_any_spelling(function, x):
    layer = with_step(function)
    with torch.inference_mode():
        converted = sc.convert(layer)
    assert is_swapped(converted)
    assert_same_results(converted, layer, x)


@cases("function", LOOK_ALIKES)
def test_what_only_looks_like_a_mask_stays_and_is_not_run(function):
    layer = with_step(function)
    generator = torch.get_rng_state()
    converted = sc.convert(layer)
    assert_state(converted, layer.state_dict())
    assert converted.parametrizations.weight[0].calls == layer.parametrizations.weight[0].calls
    assert torch.equal(torch.get_rng_state(), generator)


def test_the_masks_of_torch_ao_alone_and_in_a_chain(x):
    layer = nn.Conv2d(8, 8, 3)
    elements, rows = torch.rand(layer.weight.shape) < 0.2, torch.arange(8) % 2 == 0
    for step in FakeSparsity(elements), FakeStructuredSparsity(rows):
        converted = sc.convert(parametrize.register_parametrization(layer, "weight", step))
        assert is_swapped(converted)
        assert_same_results(converted, layer, x)
    assert not is_swapped(
        sc.convert(parametrize.register_parametrization(layer, "weight", nn.Dropout()).eval())
    )


def test_pruning_hooks_that_are_no_fixed_mask():
    class Leaky(prune.L1Unstructured):
        def apply_mask(self, module):
            return module.weight_orig * (module.weight_mask + 0.1 * module.training)

    leaky, learned, soft = nn.Conv2d(8, 8, 3), hooked(nn.Conv2d(8, 8, 3)), hooked(nn.Linear(9, 9))
    Leaky.apply(leaky, "weight", 0.9)
    learned.weight_mask = nn.Parameter(learned.weight_mask)
    soft.weight_mask *= 0.5
    converted = sc.convert(nn.Sequential(leaky, learned, soft))
    assert not any(map(is_swapped, converted))
    with pytest.raises(ValueError, match=r'"0\.weight": its pruning hook does more'):
        sc.dense_state_dict(converted.state_dict())


def cut(layer, index, outputs=None):
    layer.weight.data = layer.weight.data[index].clone()
    layer.bias.data = layer.bias.data[:outputs].clone()
    return layer


def changed(layer, **settings):
    vars(layer).update(settings)
    return layer


def reflecting(groups):
    return removed(nn.Conv2d(8, 8, 3, padding=1, groups=groups, padding_mode="reflect"))


ALL, TWO = slice(None), slice(2)
SURGERY = {
    "outputs": (lambda: cut(LAYERS["conv"](), slice(5), 5), True),
    "inputs": (lambda: cut(removed(nn.Conv2d(9, 8, 3)), (ALL, slice(8))), True),
    "kernel": (lambda: cut(LAYERS["conv"](), (ALL, ALL, TWO)), True),
    "groups": (lambda: changed(cut(LAYERS["conv"](), (ALL, TWO)), groups=4), True),
    "now depthwise": (lambda: changed(cut(nn.Conv2d(16, 8, 3), (ALL, slice(1))), groups=8), True),
    "transposed": (lambda: cut(LAYERS["transposed"](), (ALL, TWO, TWO), 2), True),
    "features": (lambda: cut(removed(nn.Linear(9, 9), 0.9), (slice(5), slice(7)), 5), True),
    "one bias": (lambda: cut(LAYERS["linear"](), ALL, 1), False),
    "integers": (lambda: changed(LAYERS["conv"](), stride=2, padding=2, dilation=2), True),
    "upsampling": (lambda: changed(LAYERS["depthwise transposed"](), stride=2), True),
    "reflecting": (lambda: reflecting(1), True),
    "padding": (lambda: changed(reflecting(1), padding=(2, 0)), False),
    "depthwise padding": (lambda: changed(reflecting(8), padding=(2, 0)), True),
    "padding list": (
        lambda: changed(reflecting(8), _reversed_padding_repeated_twice=[2, 0, 0, 1]),
        True,
    ),
    "cropping": (
        lambda: changed(reflecting(8), _reversed_padding_repeated_twice=[-1, 0, 0, 1]),
        False,
    ),
}


@pytest.mark.parametrize(("build", "swapped"), SURGERY.values(), ids=SURGERY)
def test_attributes_left_stale_by_surgery(build, swapped, x):
    layer = build()
    converted = sc.convert(layer)
    assert is_swapped(converted) == swapped
    copies = [converted, sc.convert(build(), state_dict=converted.state_dict())]
    if hasattr(converted, "to_dense"):
        copies += converted.to_dense(), type(converted).from_dense(layer)
    for each in copies:
        assert_same_results(each, layer, x)
    for name in "in_channels", "out_channels", "kernel_size", "out_features", "padding":
        assert getattr(converted, name, None) == getattr(layer, name, None)


def test_a_saved_pattern_does_not_swap_a_patched_layer(x):
    source, fresh = sc.convert(LAYERS["conv"]()), nn.Conv2d(8, 8, 3, padding=1)
    fresh._conv_forward = doubled(fresh._conv_forward)
    loaded = sc.convert(fresh, state_dict=source.state_dict())
    torch.testing.assert_close(loaded(x), 2 * source(x))


def test_errors_name_the_layer():
    model = nn.Sequential(nn.ReLU(), nn.Sequential(hooked(nn.Conv2d(8, 8, 3))))
    model[1][0].weight_orig.data = torch.ones(5, 8, 3, 3)
    with pytest.raises(ValueError, match=r'layer "1\.0", a Conv2d: .*size'):
        sc.convert(model)
    model[1][0].lock = threading.Lock()
    with pytest.raises(TypeError, match=r'layer "1\.0", a Conv2d: .*lock'):
        sc.convert(model)

"""How "auto" routes on a GPU, with scripted times and the interpreter for a device."""

import dataclasses

import pytest
import torch
from torch import nn

import skimconv as sc
from models.networks import assert_same, ready
from pool.checks import CHECKS
from pruned.cases import pruned_case
from skimconv import select
from skimconv.backends import autotune, cuda_graphs
from skimconv.backends.torch import pool as torch_pool
from skimconv.core.cache import Cache
from skimconv.core.problem import Conv
from sparse.checks import check_conv, random_sparse
from support.cases import case
from support.compare import assert_exact
from support.tensors import integers
from triton_backend.graphs import cpu_with_graphs
from triton_backend.networks import check_wrapper, every_step
from triton_backend.watching import launches, module, names, never_waiting

pytestmark = pytest.mark.cpu_only  # a count from a real device may arrive late

DENSE = case((10,), (3,), 2, 3, padding=1)
DEPTHWISE = case((10,), (3,), 1, 1, groups=3, padding=1)
each_winner = pytest.mark.parametrize("winner", ["ours", "theirs"])


class Clock:
    """Runs what it is to time. Our kernels take `full` seconds, or `fixed` if none is active."""

    def __init__(self):
        self.theirs, self.fixed, self.full = 4.0, 1.0, 11.0  # which break even at 30%
        self.count, self.launched, self.plan = 0, [], None

    def favour(self, winner):
        self.theirs = {"ours": 20.0, "theirs": 0.5}[winner]

    def __call__(self, call, device):
        self.count += 1
        with launches() as seen:
            call()
        self.launched += seen
        masks = [each.arguments["flags"] for each in seen if each.name == "count_active"]
        masks += [each.arguments["flags"] for each in seen if each.name == "depthwise"]
        masks = [getattr(each, "start", each) for each in masks if each is not None]
        densifying = 0.1 * ("densified" in self.plan.name)
        if "torch" in self.plan.name:
            return densifying + self.theirs
        return densifying + (self.fixed if masks and not masks[0].any() else self.full)

    def untimed(self, seen):
        timed = {id(each.arguments) for each in self.launched}
        return [each for each in seen if id(each.arguments) not in timed]

    def kernels_of(self, function, *arguments, **named):
        """Those that the call launches other than for timing."""
        with launches() as seen:
            function(*arguments, **named)
        return names(self.untimed(seen))


@pytest.fixture(autouse=True)
def clock(triton_installed, monkeypatch):
    clock, cost = Clock(), autotune._cost
    selector = dataclasses.replace(select._gpu(is_forced=False))

    def announced(plan, *rest):
        clock.plan = plan
        return cost(plan, *rest)

    monkeypatch.setattr(select, "_automatic", lambda _: selector)
    monkeypatch.setattr(autotune, "_cost", announced)
    monkeypatch.setattr(autotune, "seconds", clock)
    monkeypatch.setattr(autotune, "_timings", Cache(1024))
    return clock


def takes_ours(clock, operands, share):
    mask = None if share is None else DENSE.mask(share)
    return "direct" in clock.kernels_of(DENSE.check, *operands, mask=mask)


def test_a_layer_is_timed_once_for_each_way_of_calling_it(clock):
    operands, counts = DENSE.integers(), []
    for check in DENSE.check, DENSE.check_gradients:
        for share in None, None, 0.5, 0.9:
            check(*operands, mask=share and DENSE.mask(share))
            counts.append(clock.count)
    assert counts == [2, 2, 5, 5, 7, 7, 10, 10]
    DENSE.check(*DENSE.integers(torch.float64))
    assert clock.count == 12


@pytest.mark.parametrize(("theirs", "limit"), [(4.2, 0.3), (8.2, 0.7)])
def test_the_previous_share_is_compared_with_the_break_even(theirs, limit, clock):
    clock.theirs, operands = theirs, DENSE.integers()
    shares = limit + 0.04, limit - 0.01, 1, 0.05, 0.05  # rounded up to twentieths
    routes = [takes_ours(clock, operands, share) for share in shares]
    assert routes == [True, False, True, False, True]


def test_layers_of_one_shape_have_their_own_counts(clock):
    thin, full = DENSE.integers(), DENSE.integers()
    calls = [(thin, 0.1), (full, 0.9)] * 3
    assert [takes_ours(clock, *call) for call in calls][2:] == [True, False] * 2
    assert clock.count == 3


@pytest.mark.parametrize(("theirs", "expected"), [(1, False), (3, True)])
def test_noise_that_makes_a_full_mask_the_faster(theirs, expected, clock):
    clock.theirs, clock.fixed, clock.full = theirs, 2.1, 2.0
    operands = DENSE.integers()
    assert [takes_ours(clock, operands, share) for share in (1, 0.1, 1)] == [expected] * 3


@each_winner
@pytest.mark.parametrize(
    ("problem", "kernel"),
    [
        (case((6,), (3,), padding=1, padding_mode="circular"), "direct"),
        (case((4,), (3,), stride=2, transposed=True), "direct"),
        (case((6,), (3,), 1, 1, groups=3, padding=1, padding_mode="reflect"), "depthwise"),
        (pruned_case((6,), (3,), 2, 2, padding=1, padding_mode="replicate"), "pruned"),
    ],
    ids=["dense", "transposed", "depthwise", "pruned"],
)
def test_results_and_gradients_on_either_route(problem, kernel, winner, clock):
    clock.favour(winner)
    for mask in None, problem.mask():
        kernels = clock.kernels_of(problem.check, mask=mask)
        assert kernel in kernels if winner == "ours" else not kernels
    kernels = clock.kernels_of(problem.check_gradients, mask=mask)
    assert any("gradient" in name for name in kernels) == (winner == "ours")


@each_winner
@pytest.mark.parametrize("kind", CHECKS)
def test_pooling_on_either_route(kind, winner, clock):
    clock.favour(winner)
    x, options = integers(2, 3, 7), {"kernel_size": 3, "stride": 2}
    assert bool(clock.kernels_of(CHECKS[kind], x, **options)) == (winner == "ours")
    count = clock.count
    CHECKS[kind](x, **options)
    assert clock.count == count > 0


def test_pooling_in_pieces_is_no_rival_to_pytorchs(clock, monkeypatch):
    clock.favour("ours")
    monkeypatch.setattr(torch_pool, "_LONGEST_WHOLE", 8)
    x = integers(1, 2, 40)
    assert (clock.kernels_of(sc.max_pool, x, 2), clock.count) == (set(), 0)


@pytest.mark.parametrize("fits", [True, False])
def test_sparse_input_takes_our_kernels_if_its_map_fits(fits, clock, monkeypatch):
    monkeypatch.setattr(module("sparse"), "_MOST_ENTRIES", 1000 if fits else 10)
    kernels = clock.kernels_of(check_conv, random_sparse((20,), 2), integers(3, 2, 3))
    assert ("sparse_conv" in kernels, clock.count) == (fits, 0)


@each_winner
@pytest.mark.parametrize("wrapper", [sc.optimize, sc.Masked, sc.Stream])
def test_wrappers_on_either_route(wrapper, winner, clock):
    clock.favour(winner)
    kernels, ours = clock.kernels_of(check_wrapper, every_step(), wrapper), {"direct", "pruned"}
    assert kernels & {*ours, "depthwise"} == ({*ours, "depthwise"} if winner == "ours" else set())


def test_masked_changes_route_with_its_previous_mask_and_never_waits(clock):
    model, x = ready(nn.Sequential(nn.Conv1d(2, 3, 3), nn.Tanh())), torch.randn(1, 2, 12)
    part, routes = sc.Masked(model), []
    part(x, mask=torch.arange(10) < 1)
    for count in 9, 2, 9:
        mask = torch.arange(10) < count
        with launches() as seen, never_waiting():
            y = part(x, mask=mask)
        assert_same(y, model(x) * mask)
        routes.append("direct" in names(seen))
    assert (routes, clock.count) == ([True, False, True], 3)


@pytest.mark.parametrize("wrapper", [sc.Masked, sc.Stream])
def test_each_level_of_activity_has_a_graph_with_its_own_routes(wrapper, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # whose sums Python would read
    model, x = ready(nn.Sequential(nn.Conv1d(2, 3, 1), nn.Tanh())), torch.randn(1, 2, 12)
    wrapped = wrapper(model)
    with cpu_with_graphs() as device:
        for count in 1, 1, 1, 11, 11, 11, 1, 1, 11:
            x = x + (mask := torch.arange(12) < count)
            y = wrapped(x, mask=mask) if wrapper is sc.Masked else wrapped(x)
            assert_same(y, model(x) * mask if wrapper is sc.Masked else model(x))
    assert ["convolution" in each.names for each in device.graphs] == [False, True]
    assert device.replays == 6


@pytest.mark.parametrize("wrapper", [sc.Masked, sc.Stream])
def test_a_change_of_route_launches_nothing_new(wrapper, clock):
    model = ready(nn.Sequential(nn.Conv1d(2, 3, 3), nn.Tanh(), nn.Conv1d(3, 3, 3, groups=3)))
    wrapped, x, seen = wrapper(model), torch.randn(1, 2, 24), []
    wrapped(x)
    for count in 1, 20, 20, 1:
        x, mask = x + (torch.arange(24) < count), torch.arange(20) < count
        with launches() as latest:
            y = wrapped(x, mask=mask) if wrapper is sc.Masked else wrapped(x)
        assert_same(y, model(x) * mask if wrapper is sc.Masked else model(x))
        seen.append(clock.untimed(latest))
    first, *later = seen
    assert ["direct" in names(each) for each in later] == [True, False, False]
    prepared = [each.form for each in first]
    assert [each.name for call in later for each in call if each.form not in prepared] == []


def test_a_layer_at_the_address_of_an_earlier_one_runs_every_route_too(clock, monkeypatch):
    monkeypatch.setattr(Conv, "layer", lambda *_: 0)
    x, mask = torch.randn(1, 2, 12), torch.ones(10)
    for _ in range(2):
        part = sc.Masked(ready(nn.Conv1d(2, 3, 3)))
        assert "direct" in clock.kernels_of(part, x, mask=mask)
        assert "direct" not in clock.kernels_of(part, x, mask=mask)


def test_each_call_of_a_shared_layer_has_its_own_count():
    shared = nn.Conv1d(2, 2, 3, padding=1)
    model = ready(nn.Sequential(shared, nn.MaxPool1d(15, 1, 7), shared))
    part, x, mask = sc.Masked(model), torch.randn(1, 2, 20), torch.arange(20) == 10
    for _ in range(2):
        with launches() as seen:
            assert_same(part(x, mask=mask), model(x) * mask)
    gathers = [each for each in seen if each.name == "direct"]
    assert [each.arguments["counted"].item() for each in gathers] == [1]


def test_a_warm_layer_never_waits_on_either_route(clock):
    operands, grad = DENSE.integers(), integers(*DENSE.output_shape)
    first, *masks = map(DENSE.mask, [0.1, 1, 0.1])
    DENSE.gradients(grad, *operands, mask=first)
    for mask, expected in zip(masks, [True, False], strict=True):
        with never_waiting():
            kernels = clock.kernels_of(DENSE.run, *operands, mask=mask)
            DENSE.gradients(grad, *operands, mask=mask)
        assert ("direct" in kernels) == expected


@each_winner
@pytest.mark.parametrize("problem", [DENSE, DEPTHWISE, pruned_case((6,), (3,), 2, 2)], ids=str)
def test_timing_touches_no_operand(problem, winner, clock, monkeypatch):
    clock.favour(winner)
    tensors = [*problem.integers(), problem.mask(), integers(*problem.output_shape)]
    before = [each.clone() for each in tensors]

    def timed_and_checked(call, device):
        seconds = clock(call, device)
        for tensor, original in zip(tensors, before, strict=True):
            assert_exact(tensor, original)
        return seconds

    monkeypatch.setattr(autotune, "seconds", timed_and_checked)
    problem.check(*tensors[:3], mask=tensors[3], out=tensors[4])
    assert clock.count


@pytest.fixture(params=["deterministic", "capturing"])
def without_timing(request, monkeypatch):
    """Call it to enter a mode in which nothing may be timed."""
    if request.param == "capturing":
        yield lambda: monkeypatch.setattr(cuda_graphs, "is_capturing", lambda _: True)
    else:
        yield lambda: torch.use_deterministic_algorithms(True)
        torch.use_deterministic_algorithms(False)


def test_fixed_routes(without_timing, clock):
    without_timing()
    operands, pruned = DENSE.integers(), pruned_case((6,), (3,), 2, 2)
    assert [takes_ours(clock, operands, share) for share in (None, 1, 1)] == [False, True, True]
    assert "depthwise" in clock.kernels_of(DEPTHWISE.check)
    assert "direct" in clock.kernels_of(pruned.check, mask=pruned.mask())
    assert "max_pool" in clock.kernels_of(CHECKS["max"], integers(1, 2, 6), kernel_size=2)
    assert clock.count == 0


def test_an_earlier_count_does_not_change_a_fixed_route(without_timing, clock):
    operands = DENSE.integers()
    assert [takes_ours(clock, operands, 1) for _ in range(2)] == [True, False]
    without_timing()
    assert takes_ours(clock, operands, 1)


def test_an_earlier_timing_does_not_change_a_deterministic_route(clock, request):
    clock.favour("theirs")
    assert not takes_ours(clock, DENSE.integers(), 0.5)
    request.getfixturevalue("fresh_memory_is_nan")
    assert takes_ours(clock, DENSE.integers(), 0.5)

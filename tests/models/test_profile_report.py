"""How a profile reads, on made-up layers with known times."""

import pytest
import rich.console

from skimconv.models.profiling.grouping import MOST_ROWS, rows_of
from skimconv.models.profiling.report import Layer, Profile


def layer(name, ms=1.0, operation="conv2d", route="gather", reason="", computed=1.0, work=100):
    done = round(computed * work)
    density = 1.0 if work else None
    return Layer(
        name, (operation,), route, reason, density, computed, done, work - done, ms / 1e3, ms / 500
    )


def profile(*layers):
    seconds = sum(each.seconds for each in layers)
    return Profile(layers, seconds, 2 * seconds, 0.0, 0.0, 0.0)


def stages(slow_block=""):
    blocks = [f"stage{stage}.{block}" for stage in range(5) for block in range(10)]
    return [layer(f"{b}.conv{n}", 50 if b == slow_block else 1) for b in blocks for n in range(4)]


def test_the_report_opens_with_the_overview():
    report = profile(
        layer("stem", 5, reason="dense weight; in full before gate (sort)"),
        layer("[body]", 3, route="pruned", reason="90% zeros; in full before gate (sort)"),
        layer("gate", 1.5, "sort", "torch", "global or unknown operation"),
        layer("up", 0.5, "upsample", "resample"),
        layer("flat", 0, "view", "view"),
    )
    lines = [
        "Whole call: 10.00 ms, against 20.00 ms in PyTorch",
        "Time goes to: dense weights 50%, pruned weights 30%, PyTorch 15%, resampling 5%",
        "Slowest: stem 5.00 ms, [body] 3.00 ms, gate 1.50 ms",
        "Runs in PyTorch: sort (1 layer, 1.50 ms)",
        "Stops skipping: gate (sort) runs the layers before it in full (2 layers, 8.00 ms)",
    ]
    assert str(report).splitlines()[:5] == report.overview().splitlines() == lines
    assert str(report).isascii()
    console = rich.console.Console(width=200)
    with console.capture() as printed:
        console.print(report)
    assert printed.get().splitlines()[:5] == lines


def test_long_lists_keep_their_slowest():
    report = profile(
        *(layer("a", n, f"op{n}", "torch", "global or unknown operation") for n in range(5))
    )
    *_, in_pytorch, stoppers = report.overview().splitlines()
    assert in_pytorch.startswith("Runs in PyTorch: op4 (1 layer, 4.00 ms), op3 ")
    assert stoppers == "Stops skipping: global or unknown operations: op4, op3, op2 and 2 more"


@pytest.mark.parametrize("layers", [(), (layer("stem"),)])
def test_it_says_when_there_is_nothing_to_mend(layers):
    assert "Runs in PyTorch: nothing\nStops skipping: nothing\n" in str(profile(*layers))


@pytest.mark.parametrize(
    "layers",
    [stages(), [layer(str(n)) for n in range(500)], [layer("same")] * 50],
    ids=["nested", "flat", "one module"],
)
def test_groups_are_few_and_lose_nothing(layers):
    rows = rows_of(layers, every_layer=False)
    assert len(rows) <= MOST_ROWS
    for field in "seconds", "dense_seconds", "multiply_adds":
        whole = sum(getattr(each, field) for each in layers)
        assert sum(getattr(row, field) for row in rows) == pytest.approx(whole)


def test_the_slowest_module_is_opened_first():
    names = [row.name for row in rows_of(stages("stage4.7"), every_layer=False)]
    assert names[-7:-5] == ["stage4.6 (4 layers)", "stage4.7.conv0"]
    assert "stage3 (40 layers)" in names


def test_a_long_flat_model_is_cut_into_runs():
    rows = rows_of([layer(f"body.{n}") for n in range(400)], every_layer=False)
    assert rows[-1].name == "body.350 to body.399 (50 layers)"


def test_a_groups_share_is_weighted_by_work():
    pair = layer("a", computed=0.1, work=900), layer("a", 2, "max", "pool", work=0)
    (row,) = rows_of([*pair, layer("a", work=100)] * 20, every_layer=False)
    assert (row.computed, row.density) == (pytest.approx(0.19), 1)
    assert (row.operations, row.route) == (("40 conv2d, 20 max",), "pool, gather")


def test_every_layer_can_be_asked_for():
    report = profile(*stages())
    assert "200 layers are grouped" in str(report)
    assert report.table().row_count <= MOST_ROWS + 2
    assert report.table(every_layer=True).row_count == 200 + 2
    assert "stage4.9.conv3" in report.text(every_layer=True)
    pytest.importorskip("matplotlib")
    assert len(report.plot().axes[0].get_yticks()) <= MOST_ROWS + 1
    assert len(report.plot(every_layer=True).axes[0].get_yticks()) == 200 + 1

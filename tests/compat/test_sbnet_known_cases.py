"""The cases of uber-research/sbnet's own tests, each a pipeline of calls."""

import json

import pytest
import torch
from torch.nn import functional as F

from skimconv.compat import sbnet
from support.data import data_file, known_answers

GEOMETRY = "bsize", "ksize", "strides", "padding"
GRID = "dynamic_bcount", "dynamic_bsize", "dynamic_bstride", "dynamic_boffset"
PIPELINES = [
    "upsample_indices",
    "sparse_conv2d",
    "convert_mask_to_block_indices+sparse_conv2d",
    "calc_block_params+convert_mask_to_indices_custom+sparse_conv2d_custom",
    "calc_padding_4d",
    "reduce_mask",
    "calc_block_params",
    "calc_block_params+reduce_mask",
    "calc_block_params+reduce_mask+sparse_gather",
    "calc_block_params+reduce_mask+sparse_gather+conv+sparse_scatter",
]


def step(name, known):
    """What the call `name` adds to the inputs, arguments and results so far."""

    def call(*names):
        return getattr(sbnet, name)(*(known[each] for each in names))

    params = known.get("block_params")
    match name:
        case "upsample_indices":
            return {"blk_indices": call("indices", "ksize", "strides")}
        case "convert_mask_to_block_indices":
            return {"blk_indices": call("mask", *GEOMETRY, "tol")}
        case "sparse_conv2d":
            return {"y": call("x", "w", "blk_indices", "strides", "padding")}
        case "calc_padding_4d":
            return {"top_bottom_left_right": call("in_shape", *GEOMETRY[1:])}
        case "calc_block_params":
            params = call("in_size", *GEOMETRY)
            grid = params.bcount, params.bsize, params.bstrides, params.boffset
            return {"block_params": params, "avgpool": False, **dict(zip(GRID, grid, strict=True))}
        case "convert_mask_to_indices_custom":
            return {"indices": call("mask", "block_params", "tol")}
        case "sparse_conv2d_custom":
            return {
                "y": call("x", "w", "indices", "block_params", "strides", "use_var", "transpose")
            }
        case "reduce_mask":
            rows, count = call("mask", *GRID, "tol", "avgpool")
            return {"active_rows": rows, "bin_counts": count}
        case "sparse_gather":
            return {"blocks": call("x", "bin_counts", "active_rows", *GRID[1:])}
        case "conv":
            stack = F.conv2d(known["blocks"].movedim(3, 1), known["w"].permute(3, 2, 0, 1))
            return {"stack": stack.movedim(1, 3)}
        case "sparse_scatter":
            operands = (known[each] for each in ("stack", "bin_counts", "active_rows", "ybase"))
            grid = params.bsize_out, params.bstrides, [0, 0]
            return {"y": sbnet.sparse_scatter(*operands, *grid, add=False)}


def run(case):
    known = dict(case["args"])
    for name, values in case["inputs"].items():
        known[name] = torch.tensor(
            values, dtype=torch.int32 if "indices" in name else torch.float32
        )
    for name in case["op"].split("+"):
        known |= step(name, known)
    return known


def plain(value):
    if isinstance(value, sbnet.BlockParams):
        return {name: list(pair) for name, pair in value._asdict().items()}
    return value.tolist() if isinstance(value, torch.Tensor) else list(value)


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.interpreted(every=3)
def test_known_answers(pipeline, backend):
    for case in known_answers("sbnet", pipeline):
        expected = case["expected"]
        if "error" in expected:
            with pytest.raises(ValueError, match="^ksize" if "ksize" in case["id"] else "^strides"):
                run(case)
        else:
            results = run(case)
            assert {name: plain(results[name]) for name in expected} == expected, case["id"]


def test_no_pipeline_is_left_out():
    cases = json.loads(data_file("known-answers.json").read_text())["cases"]
    assert {case["op"] for case in cases if case["project"] == "sbnet"} == set(PIPELINES)

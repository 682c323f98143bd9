"""Stores a release's objects, results and interface in a new folder beside this file.

With the release's source unpacked at SOURCE, from the root of the repository:

    git archive COMMIT src | tar -x -C SOURCE
    PYTHONPATH=SOURCE/src:tests python -m release.generate COMMIT SOURCE

First give each new public class a case in cases.py. Commit the folder, and never write it again:
the tests find it by themselves.
"""

import argparse
import json
import zipfile
from pathlib import Path

import torch
from torch import nn

import skimconv as sc
from release import cases, interface, records


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("commit", help="the release's short hash, which names the folder")
    parser.add_argument("source", type=Path, help="the folder that holds the release's src")
    args = parser.parse_args()
    if not Path(sc.__file__).resolve().is_relative_to(args.source.resolve()):
        parser.error(f"skimconv comes from {sc.__file__}, but must come from {args.source}")
    folder = records.FOLDER / args.commit
    folder.mkdir()
    with zipfile.ZipFile(folder / records.OBJECTS, "w") as archive:
        for name, data in [*_objects(), *_program(folder / records.PROGRAM)]:
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    described = {
        "torch": torch.__version__.partition("+")[0],
        "signatures": interface.signatures(),
        "schemas": interface.schemas(),
        "flags": interface.flags(),
    }
    text = json.dumps(described, indent=1, sort_keys=True)
    (folder / records.INTERFACE).write_text(text + "\n", encoding="utf-8")


def _objects():
    for name, case in cases.CASES.items():
        torch.manual_seed(1)  # not the tests' seed, whose new layers must have other weights
        subject, inputs = case.build(), case.inputs()
        yield f"{name}/object.pt", (pickled := records.saved(subject))
        if isinstance(subject, nn.Module) and (state := subject.state_dict()):
            yield f"{name}/state.pt", records.saved(state)
        loaded = records.unpickled(pickled)
        record = {"inputs": inputs, "settings": records.settings(loaded)}
        record["outcome"] = records.outcome(case, loaded, inputs)
        yield f"{name}/record.pt", records.saved(record)


def _program(path):
    torch.manual_seed(1)
    model, inputs = cases.EveryOperator(), (*cases.image(side=8), torch.rand(8, 8) < 0.5)
    program = torch.export.export(model, inputs)
    for node in program.graph.nodes:
        for origin in "stack_trace", "nn_module_stack":  # the author's paths and modules
            node.meta.pop(origin, None)
    with path.open("wb") as file:
        torch.export.save(program, file)
    results = records.plain(model(*inputs))
    yield "program/record.pt", records.saved({"inputs": inputs, "results": results})


if __name__ == "__main__":
    main()

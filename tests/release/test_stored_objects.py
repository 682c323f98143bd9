"""What a release saved loads into the current code, and gives what it gave then."""

import io
import re
import zipfile

import pytest
import torch

import skimconv as sc
from release import cases, interface, records
from release.records import assert_same, outcome

# A wrapper that fell back to its model would give the right result too.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

RELEASES = [records.Release(commit) for commit in records.RELEASES]
each_release = pytest.mark.parametrize("release", RELEASES, ids=str)


def each_stored(kind):
    stored = [(release, name) for release in RELEASES for name in release.names(kind)]
    return pytest.mark.parametrize(("release", "name"), stored, ids=str)


def test_the_first_release_is_there():
    assert "406f1d4" in records.RELEASES


@each_stored("object")
def test_a_pickle_loads_and_gives_its_results(release, name):
    subject, record = release.subject(name), release.data(name, "record")
    found = {key: records.plain(getattr(subject, key)) for key in record["settings"]}
    assert found == record["settings"]
    assert_same(outcome(cases.CASES[name], subject, record["inputs"]), record["outcome"])


@each_stored("object")
def test_a_loaded_pickle_can_be_saved_again(release, name):
    subject = release.subject(name)
    assert type(records.unpickled(records.saved(subject))) is type(subject)


@each_stored("state")
def test_a_state_dict_loads_into_a_new_model(release, name):
    case, state = cases.CASES[name], release.data(name, "state")
    model = case.restore(state) if case.restore else case.build()
    if not case.restore:
        model.load_state_dict(state)
    assert_same(dict(model.state_dict()), dict(state), "state")
    record = release.data(name, "record")
    assert_same(outcome(case, model, record["inputs"]), record["outcome"])


@each_stored("state")
def test_a_pickled_model_still_saves_and_loads_its_state(release, name):
    model, state = release.subject(name), release.data(name, "state")
    model.load_state_dict(state)
    assert_same(dict(model.state_dict()), dict(state), "state")


@each_release
def test_a_converted_state_loads_into_the_plain_model(release):
    model, record = cases.network(), release.data("convert pruned", "record")
    model.load_state_dict(sc.dense_state_dict(release.data("convert pruned", "state")))
    assert_same(model(*record["inputs"]), record["outcome"]["results"])


@each_release
def test_every_released_class_has_a_pickle(release):
    stored = {type(release.subject(name)) for name in release.names("object")}
    current, signatures = interface.public_objects(), release.interface["signatures"]
    classes = [name for name, text in signatures.items() if text.partition("(")[0] == "class"]
    assert "skimconv.Stream" in classes
    assert [name for name in classes if current[name] not in stored] == []


@each_release
def test_an_exported_program_loads_and_gives_its_results(release):
    if torch.__version__ < release.interface["torch"]:
        pytest.skip("PyTorch does not promise to load the programs of a later version")
    program = torch.export.load(io.BytesIO((release.folder / records.PROGRAM).read_bytes()))
    called = {str(node.target) for node in program.graph.nodes}
    only_in_gradients = ("_backward", "sum_blocks")
    forward = [
        name for name in release.interface["schemas"] if not name.endswith(only_in_gradients)
    ]
    assert {f"{name.replace('::', '.')}.default" for name in forward} <= called
    record = release.data("program", "record")
    assert_same(records.plain(program.module()(*record["inputs"])), record["results"])


def contents(data):
    """Of every file, however deep in archives."""
    if not data.startswith(b"PK"):
        return [data]
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return [part for name in archive.namelist() for part in contents(archive.read(name))]


@each_release
def test_the_files_name_no_source_file_and_no_test(release):
    """A path is the author's own, and a class of the tests could be changed to suit the code."""
    parts = [part for path in release.folder.iterdir() for part in contents(path.read_bytes())]
    pattern = re.compile(rb"\w[/\\]+\w+\.py\b|release\.cases")
    assert [found[0] for found in map(pattern.search, parts) if found] == []

"""`partita.save` and `partita.load`. The files in saved/ pin version 1 of the format, and are never rewritten."""

import json
import math
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import RUNS, resumed
from mixture_oracle import graphs
from safetensors import safe_open
from safetensors.torch import save_file

import partita
from partita import (
    FormatError,
    MonotonicCircuit,
    OrthogonalCircuit,
    SquaredCircuit,
    UnitaryCircuit,
    inputs,
    regions,
)
from partita.circuits import Variable
from partita.circuits.saving import CLASSES
from partita.formats import archive

SAVED = Path(__file__).with_name("saved")
DENSITIES = [inputs.Categorical(3), inputs.Binomial(4), inputs.Gaussian(0.01), inputs.Categorical(3)]
BASES = [inputs.Categorical(4), inputs.Fourier(5, -1, 3), inputs.Legendre(4, 0, 2), inputs.Hermite(4, 1, 2)]


def orthogonal(weight=2j):
    x, y, z = Variable(0, inputs.Categorical(3)), Variable(1, BASES[2]), Variable(2, BASES[3])
    shared = z[0] + 0.5 * z[2]
    return OrthogonalCircuit((x([1, 1, 0]) + x[2]) * y[0] * shared + weight * x([1, -1, 0]) * y[1] * shared)


MODELS = {
    "monotonic": lambda: MonotonicCircuit(regions.quad_graph(2, 2), DENSITIES, 2),
    "monotonic_kronecker": lambda: MonotonicCircuit(regions.quad_tree(2, 2, 4), DENSITIES, 2, "kronecker"),
    "squared": lambda: SquaredCircuit(regions.chain(4), BASES, 3, "kronecker", widths=[2, 3, 3, 1, 2, 2, 1]),
    "squared_real": lambda: SquaredCircuit(regions.random_tree(4), BASES, 2, complex=False, squares=2),
    "unitary": lambda: UnitaryCircuit(regions.multi_split(2, 2), BASES, 2, "kronecker", squares=2),
    "unitary_real": lambda: UnitaryCircuit(regions.balanced(4), BASES, 2, complex=False),
    "orthogonal": orthogonal,
    "orthogonal_real": lambda: orthogonal(weight=-2),
}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.partita"
    partita.save(MODELS["unitary"](), path)
    return path


def assert_comes_back(model, path):
    partita.save(model, path)
    loaded = partita.load(path)
    assert type(loaded) is type(model)
    assert loaded.inputs == model.inputs
    for tensors in (torch.nn.Module.parameters, torch.nn.Module.buffers):
        torch.testing.assert_close(list(tensors(loaded)), list(tensors(model)), rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    x = torch.ones(2, model.num_vars).tril()
    assert torch.equal(loaded.log_prob(x), model.log_prob(x))


def rewrite(path, change):
    """Change a file's content, and give it the checksum that fits."""
    record, tensors = archive.read(path, "model")
    change(record, tensors)
    archive.write(path, "model", archive.Archive(record, tensors))


@pytest.mark.parametrize("name", MODELS)
def test_every_class_and_input_comes_back(name, tmp_path):
    assert_comes_back(MODELS[name](), tmp_path / "model.partita")


@pytest.mark.parametrize("graph", graphs())
def test_every_region_graph_comes_back(graph, tmp_path):
    graph, family = graphs()[graph], inputs.Categorical(6)
    kinds = [MonotonicCircuit, SquaredCircuit, UnitaryCircuit] if graph.is_structured else [MonotonicCircuit]
    for kind in kinds:
        assert_comes_back(kind(graph, family, 2), str(tmp_path / "model"))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("monotonic", torch.float64),
        ("monotonic", torch.bfloat16),
        ("unitary", torch.float64),
        ("orthogonal", torch.float32),
    ],
)
def test_the_precision_is_kept(name, dtype, tmp_path):
    assert_comes_back(MODELS[name]().to(dtype), tmp_path / "model.partita")


def test_learned_weights_of_a_formula_are_kept(tmp_path):
    model = orthogonal()
    model.weights.data.normal_()
    assert_comes_back(model, tmp_path / "model.partita")


@pytest.mark.parametrize("name", ["orthogonal", "unitary"])
def test_complex_doubles_load_wherever_the_header_ends(name, path):
    """One of the two paddings puts them 8 bytes off their alignment."""
    model = MODELS[name]().double()
    for padding in (0, 8):
        partita.save(model, path)
        rewrite(path, lambda record, _, padding=padding: record.update(padding=" " * padding))
        tensors = archive.read(path, "model").tensors.values()
        assert all(tensor.data_ptr() % tensor.itemsize == 0 for tensor in tensors)
        torch.testing.assert_close(partita.load(path).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_a_pipe_is_written_to_and_not_replaced(path):
    pipe = path.with_name("pipe")
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        partita.save(orthogonal(), pipe)
        path.write_bytes(reader.read())
    assert pipe.is_fifo()
    assert isinstance(partita.load(path), OrthogonalCircuit)


@pytest.mark.parametrize("name", MODELS)
def test_version_1_files_open_with_the_same_likelihoods(name):
    expected = json.loads((SAVED / "likelihoods.json").read_text())[name]
    rows = torch.tensor([[math.nan if value is None else value for value in row] for row in expected["rows"]])
    found = partita.load(SAVED / f"{name}.partita").log_prob(rows)
    assert found.tolist() == pytest.approx(expected["log_prob"], abs=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_version_1_checkpoints_resume_to_the_same_scores(name, tmp_path):
    history = resumed(name, shutil.copy(SAVED / f"{name}.checkpoint", tmp_path))[1]
    expected = json.loads((SAVED / "histories.json").read_text())[name]
    assert history.valid[:2] == expected[:2]
    assert history.valid == pytest.approx(expected, abs=1e-4)


def test_every_class_has_a_version_1_file():
    classes = {
        archive.read(file, "model").record["class"] for file in SAVED.parents[1].glob("*/saved/*.partita")
    }
    assert classes == {*CLASSES, "TableModel"}


def test_logits_may_be_infinite_while_they_define_a_distribution(path):
    model = MODELS["monotonic"]()
    model.weights[0].data[..., 0] = -math.inf
    for group, own in zip(model.groups, model.leaves, strict=True):
        own.data[:, -1] = math.inf if isinstance(group.input, inputs.Binomial) else -math.inf
    assert_comes_back(model, path)
    model.weights[0].data.fill_(-math.inf)
    with pytest.raises(ValueError, match="got infinities"):
        partita.save(model, path)


def test_loading_draws_no_random_numbers_and_lets_go_of_the_file(path):
    state, before = torch.get_rng_state(), path.read_bytes()
    model = partita.load(path, "cpu")
    assert torch.equal(torch.get_rng_state(), state)
    path.write_bytes(bytes(len(before)))
    partita.save(model, path)
    assert archive.read(path, "model").tensors["entries"].abs().sum() > 0
    model.check()


def test_any_safetensors_reader_opens_it(path):
    with safe_open(path, "np") as file:
        header = json.loads(file.metadata()["partita"])
        assert (header["version"], header["record"]["class"]) == (1, "UnitaryCircuit")
        assert 2 * file.get_tensor("shapes").prod(1).sum() == file.get_tensor("entries").size


def test_every_cut_and_every_changed_byte_is_named_as_damage(path):
    content = path.read_bytes()
    flipped = [
        content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in range(0, len(content), 7)
    ]
    for damaged in [*flipped, *(content[:end] for end in range(0, len(content), 61)), content + b"\0"]:
        path.write_bytes(damaged)
        with pytest.raises(FormatError, match=r"model\.partita .*damaged"):
            partita.load(path)


class Announces:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("dump", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))])
def test_a_pickle_is_refused_unopened(dump, path):
    dump(Announces(path.with_name("opened")), path)
    with pytest.raises(FormatError, match="not a safetensors file"):
        partita.load(path)
    assert not path.with_name("opened").exists()


def test_other_files_are_named_for_what_they_are(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", 2)
        partita.save(orthogonal(), path)
    with pytest.raises(FormatError, match=r"version 2.*reads version 1"):
        partita.load(path)
    archive.write(path, "checkpoint", archive.Archive({}, {}))
    with pytest.raises(FormatError, match="a Partita checkpoint, not a model"):
        partita.load(path)
    save_file({"weight": torch.ones(2, device="cpu")}, path)
    with pytest.raises(FormatError, match="a safetensors file, but not a Partita model"):
        partita.load(path)
    with pytest.raises(FileNotFoundError):
        partita.load(path.with_name("absent"))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("unitary", lambda record, _: record.update({"class": "Module"})),
        ("unitary", lambda record, _: record["config"].update(complex=False)),
        ("unitary", lambda record, _: record["config"].update(regions=[0, [[5]]])),
        ("unitary", lambda _, tensors: tensors.update(shapes=tensors["shapes"].flip(1))),
        ("monotonic", lambda record, _: record["config"].update(units=1000)),
        ("monotonic", lambda record, _: record["config"]["inputs"]["kinds"][0].update(kind="Poisson")),
        ("monotonic", lambda _, tensors: tensors.pop("entries")),
        ("orthogonal", lambda record, _: record["config"]["sums"][-1][0].append(0)),
        ("monotonic", lambda _, tensors: tensors.update(entries=tensors["entries"] * math.nan)),
        ("monotonic", lambda _, tensors: tensors.update(entries=tensors["entries"].to(torch.float8_e5m2))),
        ("orthogonal", lambda _, tensors: tensors.update(coefficients=tensors["coefficients"] * 0)),
        ("orthogonal", lambda record, _: record["config"]["sums"].reverse()),
        ("orthogonal", lambda _, tensors: tensors.update(weights=tensors["weights"][1:])),
        ("orthogonal_real", lambda _, tensors: tensors.update(weights=tensors["weights"] * math.inf)),
        ("squared_real", lambda _, tensors: tensors.update(entries=tensors["entries"] * math.inf)),
        ("monotonic", lambda _, tensors: tensors.update(shapes=torch.empty(2**40, 0))),
    ],
)
def test_a_whole_file_that_describes_no_circuit_is_refused(name, change, path):
    partita.save(MODELS[name](), path)
    rewrite(path, change)
    with pytest.raises(FormatError, match=r"model\.partita does not describe a model"):
        partita.load(path)


@pytest.mark.parametrize(
    ("field", "value"),
    [("states", 2**40), ("shares", -1), ("shares", math.nan), ("lows", 1e300), ("highs", None)],
)
def test_a_table_with_an_unsound_column_is_refused(field, value, path):
    record, tensors = archive.read(SAVED.parents[1] / "tables/saved/pets.partita", "model")
    next(column for column in record["config"]["columns"] if field in column)[field][1] = value
    archive.write(path, "model", archive.Archive(record, tensors))
    with pytest.raises(FormatError, match="does not describe a model"):
        partita.load(path)


def test_what_cannot_be_saved_is_named_and_leaves_the_old_file(path):
    before, model = path.read_bytes(), MODELS["monotonic"]()
    with pytest.raises(ValueError, match=r"model must be one of .* got Linear"):
        partita.save(torch.nn.Linear(1, 1), path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        partita.save(model, path.with_name("absent") / "model.partita")
    model.weights[0].data.fill_(math.nan)
    with pytest.raises(ValueError, match="got NaN"):
        partita.save(model, path)
    model.leaves.double()
    with pytest.raises(ValueError, match="parameters of one type"):
        partita.save(model, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]

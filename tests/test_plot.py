import importlib.util
import io
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.colors import to_hex
from test_formats import C2D, PSDD, VTREE

import partita
from partita import extras, inputs, plot, regions
from partita.cli import main
from partita.plot.layout import Node, _places

pytestmark = pytest.mark.host
matplotlib.use("agg")
AWKWARD = ["$\\frac$", "</text><script>", "a\x00--b"]


@pytest.fixture(autouse=True)
def _close():
    yield
    pyplot.close("all")


def texts(figure):
    return [text.get_text() for text in figure.findobj(matplotlib.text.Text)]


@pytest.mark.parametrize(
    "build",
    [
        lambda: partita.FactoredChainCRF(torch.randn(2, 5, 3), torch.randn(3, 3), lengths=[5, 3]),
        lambda: partita.LinearChainCRF(torch.randn(2, 4, 3, 3), [5, 3]),
        lambda: partita.SemiMarkovCRF(torch.randn(2, 5, 3, 3, 3), [6, 4]),
        lambda: partita.FactoredSemiMarkovCRF(torch.randn(2, 5, 3), *torch.randn(2, 3, 3), lengths=[5, 3]),
    ],
)
def test_a_chain_shows_a_distribution_and_one_best_label_for_each_token(build):
    ax = plot.chain(build(), "abcde", "xyz", item=1).axes[0]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["a", "b", "c"]
    np.testing.assert_allclose(ax.images[0].get_array().sum(0), [1, 1, 1], rtol=1e-5)
    assert sum(round(box.get_width()) for box in ax.patches) == 3


def test_spans_join_each_node_of_the_best_tree_to_its_children():
    scores = torch.zeros(3, 3, 2)
    scores[1, 2, 1] = 5
    ax = plot.spans(partita.TreeCRF(scores), "abc", ["S", "VP"]).axes[0]
    assert sorted(line.get_xydata().tolist() for line in ax.lines) == [
        [[0, 0], [1, 2], [1.5, 1]],
        [[1, 0], [1.5, 1], [2, 0]],
    ]
    assert [text.get_position() for text in ax.texts if text.get_text() == "VP"] == [(1.5, 1)]
    grammar = partita.SentCFG((torch.randn(4, 1), torch.randn(1, 2, 2), torch.zeros(1)))
    assert texts(plot.spans(grammar, labels=["S", "word"])).count("S") == 3


def test_arcs_show_their_probabilities():
    scores = torch.tensor([[3.0, 1], [1, 1]]).log()
    shown = texts(plot.arcs(partita.DependencyCRF(scores, multiroot=False), ["see", "it"]))
    assert {"see", "it", "root 0.75", "0.75", "root 0.25", "0.25"} <= set(shown)


def test_an_alignment_shows_the_best_path_and_the_letters():
    d = partita.AlignmentCRF.from_substitutions(torch.randn(3, 4), 1.0)
    ax = plot.alignment(d, "GAT", "GCAT").axes[0]
    assert ax.lines[0].get_xydata()[:, ::-1].tolist() == [
        cell for cell in d.decode().tolist() if cell[0] >= 0
    ]
    assert (ax.get_yticks().tolist(), ax.get_yticklabels()[0].get_text()) == ([1, 2, 3], "G")


@pytest.mark.parametrize(
    "draw",
    [
        lambda: plot.chain(partita.FactoredChainCRF(torch.zeros(3, 3), torch.zeros(3, 3)), AWKWARD, AWKWARD),
        lambda: plot.spans(partita.TreeCRF(torch.eye(3).expand(3, 3, 3)), AWKWARD, AWKWARD),
        lambda: plot.arcs(partita.DependencyCRF(torch.zeros(3, 3, 3), labelled=True), AWKWARD, AWKWARD),
        lambda: plot.alignment(partita.AlignmentCRF(torch.zeros(3, 3, 3)), AWKWARD, AWKWARD),
        lambda: plot.vtree(partita.Vtree.balanced(3), AWKWARD),
    ],
)
def test_text_stays_text(draw, tmp_path):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        draw().savefig(tmp_path / "a.svg")
    written = {element.text for element in ElementTree.parse(tmp_path / "a.svg").iter()}
    assert {"$\\frac$", "</text><script>", "a\\x00--b"} <= written


def test_only_smoothing_gates_are_marked(tmp_path):
    def marked(f):
        discs = plot.circuit(f).axes[0].lines
        return sum(len(own.get_xdata()) for own in discs if to_hex(own.get_markerfacecolor()) == "#fdae6b")

    (tmp_path / "a.nnf").write_text("nnf 5 4 2\nL 1\nL -1\nL 2\nA 2 1 2\nO 1 2 0 3\n")
    f = partita.read(tmp_path / "a.nnf")
    assert (marked(f), marked(f.smooth())) == (0, 1)


def test_no_two_nodes_share_a_place():
    rng = np.random.default_rng(0)
    for size in range(1, 60):
        nodes = [Node("", rng.integers(i, size=rng.integers(4)).tolist() if i else []) for i in range(size)]
        xs, depths = _places(nodes)
        assert all(depths[child] > depths[i] for i, node in enumerate(nodes) for child in node.children)
        assert all((np.diff(np.sort(xs[depths == depth])) >= 1 - 1e-9).all() for depth in set(depths))


def test_bad_arguments():
    d = partita.TreeCRF(torch.zeros(2, 3, 3, 1))
    for draw, message in [
        (lambda: plot.spans(d), r"item must pick one item of the batch of shape \(2,\)"),
        (lambda: plot.spans(d, item=2), "item must pick"),
        (lambda: plot.spans(d, "ab", item=0), "tokens must have 3 entries, got 2"),
        (lambda: plot.chain(d), "d must be one of FactoredChainCRF"),
        (lambda: plot.spans(partita.TreeCRF(torch.full((2, 2, 1), torch.nan))), "NaN"),
        (lambda: plot.regions(regions.chain(1000)), "600 nodes"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw()


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in {"a.nnf": C2D, "a.vtree": VTREE, "p.psdd": PSDD, "input.svg": C2D}.items():
        (tmp_path / name).write_text(text)
    partita.save(partita.MonotonicCircuit(regions.chain(3), inputs.Categorical(2), 2), "m.partita")
    assert main(["draw", "a.nnf", "--smooth", "-o", "a.svg"]) == 0
    assert "smoothing gate" in (tmp_path / "a.svg").read_text()
    for name in ("a.vtree", "m.partita"):
        assert main(["draw", name, "-o", "a.PNG"]) == 0
        assert (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")
    for line, message in [
        ("a.nnf -o a.pdf", ".svg or a .png"),
        ("input.svg -o input.svg", "overwrite the input"),
        ("a.vtree --smooth -o b.svg", "only a logic circuit"),
        ("p.psdd -o b.svg", "can be drawn"),
    ]:
        assert main(["draw", *line.split()]) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "b.svg").exists()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(
        extras, "find_spec", lambda name: None if name == "matplotlib" else importlib.util.find_spec(name)
    )
    with pytest.raises(ModuleNotFoundError, match=r"needs matplotlib.*pip install"):
        extras.require("plot", "partita.plot")


def test_an_arrow_s_head_is_clear_of_its_box_in_the_first_drawing():
    tables = [(("a",), torch.full((2,), 0.5)), (("a", "b"), torch.full((2, 2), 0.5))]
    figure = plot.network(partita.BayesianNetwork({"a": 2, "b": 2}, tables))
    first, second = io.BytesIO(), io.BytesIO()
    for file in (first, second):
        figure.savefig(file, format="raw")
    assert first.getvalue() == second.getvalue()


def test_the_example_draws_each_of_the_manual_s_pictures(monkeypatch):
    from pictures import pictures

    monkeypatch.setattr("partita.cli.demo.sentences.STEPS", 1)
    kept = Path(__file__).parents[1].glob("docs/pictures/*.png")
    assert {name for name, _ in pictures()} == {path.stem for path in kept}

"""Every method of `TableModel`, and the pictures.

A peer's model is not ours, so its answers are checked for their quality, and those of pandas to a few per cent.
"""

import io
import warnings
from functools import cache, partial

import matplotlib
import networkx
import numpy as np
import pandas as pd
import torch
from harness import Contender
from matplotlib import pyplot
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

import partita
from partita import TableModel, plot, regions
from sweeps.frame import SIZES, Race, Row

ROWS = (97, 1_903, 19_031)
LABELS = {"kind": ["ant", "bee", "cow"], "site": ["east", "north", "south", "west"], "sick": ["no", "yes"]}


def generated(rows):
    """A whole table, and the same with a seventh of its cells missing. Every column follows a hidden cause."""
    random = np.random.default_rng(rows)
    cause = random.normal(size=(rows, 1))
    numbers = cause * np.linspace(1, 3, 9) + random.normal(size=(rows, 9)) / 2
    whole = pd.DataFrame(numbers[:, :6].round(2), columns=[*"uvwxyz"])
    for (name, labels), values in zip(LABELS.items(), numbers[:, 6:].T, strict=True):
        whole[name] = pd.qcut(values, len(labels), labels).astype(str)
    return whole, whole.mask(random.random(whole.shape) < 1 / 7)


def coded(table):
    """What scikit-learn needs, and so part of its time."""
    codes = {name: table[name].map(dict(zip(own, range(9), strict=False))) for name, own in LABELS.items()}
    return table.assign(**codes).to_numpy(float)


@cache
def fitted(rows):
    whole, holed = generated(rows)
    return whole, holed, TableModel().fit(holed)


def is_close(column, whole):
    return bool(np.abs(np.asarray(column, float) - whole.u).mean() < 0.1)


def fit(whole, holed, _):
    ours = Contender(lambda: TableModel().fit(holed), lambda model: is_close(model.impute(holed).u, whole))
    peer = Contender(
        lambda: IterativeImputer().fit(coded(holed)),
        lambda imputer: is_close(imputer.transform(coded(holed))[:, 0], whole),
    )
    return Race(ours, {"IterativeImputer": peer})


def impute(method, whole, holed, model):
    imputer = IterativeImputer().fit(coded(holed))
    ours = Contender(lambda: getattr(model, method)(holed), lambda table: is_close(table.u, whole))
    peer = Contender(lambda: imputer.transform(coded(holed)), lambda cells: is_close(cells[:, 0], whole))
    return Race(ours, {"IterativeImputer": peer})


def fillings(_, holed, model):
    ours = Contender(lambda: model.fillings(holed), lambda found: sum(len(each.rows) for each in found))
    return Race(ours, reference=lambda: holed.isna().sum().sum(), operations=3 * products(model, holed))


def predict(method, whole, holed, model):
    def is_good(answers):
        answers = np.asarray(answers)
        is_sick = answers == "yes" if answers.ndim == 1 else answers[:, 1] > 0.5
        return bool((is_sick == (whole.sick == "yes")).mean() > 0.85)

    trees = HistGradientBoostingClassifier(random_state=0).fit(coded(holed)[:, :-1], whole.sick)
    peer = Contender(lambda: getattr(trees, method)(coded(holed)[:, :-1]), is_good)
    return Race(Contender(lambda: getattr(model, method)(holed), is_good), {"boosted trees": peer})


def products(model, table):
    return 2 * len(table) * sum(stack.numel() for stack in model.circuit_.weights)


def score(method, _, holed, model):
    """The check is on the categories alone, whose likelihood is a probability."""
    first = holed[[*LABELS]].dropna()[:1]
    ours = Contender(lambda: getattr(model, method)(holed), lambda _: float(model.score(first)))
    return Race(
        ours, reference=lambda: model.log_probability(first.iloc[0]), operations=products(model, holed)
    )


def question(ask, count, whole, _, model):
    ours, peer = partial(ask, model), lambda: count(whole[(whole.u > 0) & (whole.site != "east")])
    contenders = [Contender(run, lambda answer: torch.tensor(np.array(answer))) for run in (ours, peer)]
    return Race(contenders[0], {"pandas, by counting": contenders[1]}, tolerance=2 / len(whole) ** 0.5)


def sample(whole, _, model):
    ours = Contender(lambda: model.sample(len(whole), GIVEN), lambda rows: bool((rows.u > 0).all()))
    return Race(ours, reference=lambda: True, floor=lambda: whole.sample(len(whole), replace=True))


GIVEN = ["u>0", "site!=east"]
METHODS = {
    "fit": fit,
    **{method: partial(impute, method) for method in ("impute", "transform")},
    "fillings": fillings,
    **{method: partial(predict, method) for method in ("predict", "predict_proba")},
    **{method: partial(score, method) for method in ("score_samples", "score")},
    "probability": partial(question, lambda m: m.probability("v>0", GIVEN), lambda t: (t.v > 0).mean()),
    "log_probability": partial(
        question, lambda m: m.log_probability("v>0", GIVEN), lambda t: np.log((t.v > 0).mean())
    ),
    "query": partial(
        question, lambda m: m.query("sick", GIVEN), lambda t: t.sick.value_counts(normalize=True).sort_index()
    ),
    "describe": partial(
        question,
        lambda m: m.describe("v", GIVEN),
        lambda t: t.v.describe([0.05, 0.25, 0.5, 0.75, 0.95]).drop(["count", "min", "max"]),
    ),
    "sample": sample,
}


def saved(draw):
    """Drawing is done when a figure is saved."""

    def run():
        figure, file = draw(), io.BytesIO()
        figure.savefig(file, format="svg")
        pyplot.close(figure)
        return file.getvalue()

    return Contender(run, lambda data: data.rstrip().endswith(b"</svg>"))


def posterior(draw, distribution, conditions):
    """The floor is a plain heat map of the marginals, with no names and no best structure."""
    d = distribution(conditions.pick(5, 13, 41))
    heat = saved(lambda: pyplot.subplots()[1].imshow(d.marginals.flatten(1)).figure)
    return Race(saved(lambda: draw(d)), reference=lambda: True, floor=heat.run)


def graph(draw, model, conditions):
    """NetworkX is given the same number of nodes and edges, and need not lay them out."""
    model = model(conditions.pick(3, 7, 70))
    axes = draw(model).axes[0]
    discs = {tuple(place) for markers in axes.lines for place in markers.get_xydata()}
    places = dict(enumerate([*discs, *(text.get_position() for text in axes.texts)]))
    tree = networkx.path_graph(len(places), networkx.DiGraph if draw is plot.network else networkx.Graph)
    pyplot.close(axes.figure)

    def peer():
        figure, own = pyplot.subplots()
        networkx.draw(tree, places, own, with_labels=True)
        return figure

    return Race(saved(lambda: draw(model)), {"NetworkX": saved(peer)})


def chain_network(size):
    tables = [((v - 1, v), torch.full((2, 2), 0.5)) for v in range(1, size)]
    return partita.BayesianNetwork(dict.fromkeys(range(size), 2), [((0,), torch.full((2,), 0.5)), *tables])


PICTURES = {
    "chain": (posterior, lambda n: partita.FactoredChainCRF(torch.randn(n, 7), torch.randn(7, 7))),
    "spans": (posterior, lambda n: partita.TreeCRF(torch.randn(n, n, 3))),
    "arcs": (posterior, lambda n: partita.DependencyCRF(3 * torch.randn(n, n))),
    "alignment": (posterior, lambda n: partita.AlignmentCRF(torch.randn(n, n + 2, 3))),
    "circuit": (graph, lambda n: partita.CNF([range(1, n + 1)]).compile()),
    "vtree": (graph, partita.Vtree.balanced),
    "regions": (graph, regions.balanced),
    "network": (graph, chain_network),
}


def rows():
    matplotlib.use("agg")
    warnings.filterwarnings("ignore", "the table lacks|.*Early stopping")

    def on_a_table(race, conditions):
        return race(*fitted(conditions.pick(*ROWS)))

    return [
        *(
            Row("TableModel", name, partial(on_a_table, race), (*SIZES, "One thread"), slow=name == "fit")
            for name, race in METHODS.items()
        ),
        *(
            Row("plot", name, partial(race, getattr(plot, name), model), tuple(SIZES))
            for name, (race, model) in PICTURES.items()
        ),
    ]

"""`TableModel` against enumeration of a small table's rows, and on odd tables."""

import itertools
import json
import math
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import estimator_checks_generator

import partita
from partita import ImpossibleError, TableModel
from partita.formats import archive
from partita.tables import TableWarning

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::partita.tables.TableWarning")]
SAVED = Path(__file__).with_name("saved")


def pets(rows=400, seed=0):
    random = np.random.default_rng(seed)
    pet = random.integers(3, size=rows)
    return pd.DataFrame(
        {
            "pet": np.array(["cat", "dog", "pony"])[pet],
            "kg": (3 + 4 * pet + random.normal(size=rows)).round(1),
            "walks": pet + random.integers(2, size=rows),
            "indoors": random.random(rows) > 0.1 + 0.4 * pet,
        }
    )


def quick(table, **options):
    return TableModel(trees=1, units=3, **options).fit(table)


@pytest.fixture(scope="module")
def model():
    return TableModel(trees=2, units=6).fit(pets())


@pytest.fixture(scope="module")
def world(model):
    """Every row but for the far tails, with its probability."""
    values = [["cat", "dog", "pony"], np.arange(-400, 600) / 10, range(4), [False, True]]
    rows = pd.DataFrame(itertools.product(*values), columns=pets().columns)
    return rows.assign(p=np.exp(model.score_samples(rows)) / 10)


CONDITIONS = [
    ("pet=dog", "pet == 'dog'"),
    ("pet = CAT, pony", "pet != 'dog'"),
    (["pet!=cat", "kg>6.3"], "pet != 'cat' and kg > 6.3"),
    ("kg>=6.3", "kg >= 6.3"),
    ("kg<6.25", "kg < 6.25"),
    ("2.5<kg<=7", "2.5 < kg <= 7"),
    ("kg!=7,3.1", "kg != 7 and kg != 3.1"),
    ({"kg": 7.1, "indoors": True}, "kg == 7.1 and indoors"),
    ({"kg": pd.Interval(4, math.inf, "left"), "walks": {1, 3}}, "kg >= 4 and walks in (1, 3)"),
    ({"pet": None, "walks": range(2)}, "walks < 2"),
    ("indoors=false", "not indoors"),
]


def test_scores_are_normalized_and_missing_cells_are_summed_out(model, world):
    assert world.p.sum() == pytest.approx(1, abs=1e-7)
    partial = pd.DataFrame({"pet": ["dog", None], "kg": math.nan, "walks": [2, None], "indoors": None})
    expected = [world.query("pet == 'dog' and walks == 2").p.sum(), 1]
    assert np.exp(model.score_samples(partial)) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(("given", "selection"), CONDITIONS)
def test_conditional_probabilities_match_enumeration(model, world, given, selection):
    part = world.query(selection)
    for event, inner in CONDITIONS[::2]:
        assert model.probability(event, given) == pytest.approx(
            part.query(inner).p.sum() / part.p.sum(), abs=1e-6
        )
    for column in ("pet", "walks"):
        expected = (part.groupby(column).p.sum() / part.p.sum()).to_dict()
        found = model.query(column, given)
        assert found.to_dict() == pytest.approx(dict.fromkeys(found.index, 0) | expected, abs=1e-6)
    kg, summary = part.groupby("kg").p.sum() / part.p.sum(), model.describe("kg", given)
    assert summary["mean"] == pytest.approx(kg @ kg.index, abs=1e-5)
    assert summary["std"] == pytest.approx((kg @ (kg.index - summary["mean"]) ** 2) ** 0.5, abs=1e-4)
    assert summary["25%"] == kg.index[kg.cumsum() >= 0.25][0]
    for interval, chance in model.query("kg", given).items():
        assert chance == pytest.approx(
            kg[(kg.index >= interval.left) & (kg.index < interval.right)].sum(), abs=1e-6
        )


@pytest.mark.parametrize(("given", "selection"), [(None, "walks >= 0"), *CONDITIONS[2:9:3]])
def test_samples_follow_the_conditional_distribution(model, given, selection):
    drawn = model.sample(20_000, given, random_state=0)
    assert drawn.eval(selection).all()
    assert drawn.dtypes.equals(pets().dtypes)
    for event, inner in CONDITIONS:
        assert drawn.eval(inner).mean() == pytest.approx(model.probability(event, given), abs=0.015)


def test_predictions_are_conditionals_that_ignore_the_column_itself(model):
    rows = pets(6, seed=1).mask(np.eye(6, 4, dtype=bool)).set_axis(list("abcdea"))
    chances, weights = model.predict_proba(rows, "pet"), model.predict(rows, "kg")
    for place in range(len(rows)):
        row = rows.iloc[place]
        assert chances.iloc[place].tolist() == pytest.approx(model.query("pet", row.drop("pet")).tolist())
        assert weights.iloc[place] == round(model.describe("kg", row.drop("kg"))["mean"], 1)
    assert model.predict(rows, "pet").tolist() == chances.idxmax(axis=1).tolist()
    assert model.predict(rows).name == "indoors"
    assert model.predict(rows[:0], "pet").empty
    assert model.predict_proba(rows[:0], "kg").empty


def test_imputation_beats_the_usual_value_and_keeps_the_rest():
    truth = pets(seed=2).astype({"pet": "category", "kg": "float32", "walks": "Int8", "indoors": "boolean"})
    holed = truth.mask(np.random.default_rng(0).random(truth.shape) < 0.2)
    before = holed.copy()
    filled = TableModel(trees=2).fit_transform(holed)
    assert holed.equals(before)
    assert filled.mask(holed.isna()).equals(holed)
    assert filled.notna().all(axis=None)
    assert (filled.pet == truth.pet)[holed.pet.isna()].mean() > 0.8
    assert (filled.kg - truth.kg)[holed.kg.isna()].std() < 0.5 * truth.kg.std()


def test_a_gap_between_clusters_is_respected():
    random, is_dog = np.random.default_rng(0), np.arange(400) < 160
    kg = np.where(is_dog, random.normal(20, 4, 400), random.normal(4, 0.5, 400))
    model = TableModel(trees=1).fit(pd.DataFrame({"is_dog": is_dog, "kg": kg}))
    assert model.probability("is_dog=true", "kg>10") > 0.97


@pytest.mark.parametrize("labels", [pd.cut([1, 9], 2), pd.to_timedelta([1, 2], "h"), [b"a", b"b"], [1, "a"]])
def test_labels_of_any_type_are_imputed_as_themselves(labels):
    table = pd.DataFrame({"label": labels, "twin": ["x", "y"]}).iloc[[0, 1] * 20]
    holed = table.mask(np.eye(40, 2, dtype=bool) & [True, False])
    assert quick(table).impute(holed).equals(table)


def test_columns_are_matched_by_name(model):
    rows = pets(5)
    assert model.score(rows.iloc[:, ::-1].rename(columns=str.upper)) == model.score(rows)
    with pytest.warns(TableWarning, match="lacks columns.*'kg'"):
        assert model.score(rows.drop(columns="kg")) == model.score(rows.assign(kg=math.nan))
    with pytest.warns(TableWarning, match="does not know: 'owner'"):
        assert model.impute(rows.assign(owner=None, pet=math.nan)).pet.notna().all()


def test_an_unseen_category_is_reported_and_is_no_evidence(model):
    rows = pets(5).assign(kg=math.nan)
    with pytest.warns(TableWarning, match="unseen categories.*'newt'"):
        filled = model.impute(rows.assign(pet="newt"))
    assert (filled.pet == "newt").all()
    assert filled.kg.equals(model.impute(rows.assign(pet=None)).kg)
    assert model.score(rows.assign(pet="newt")) == pytest.approx(
        model.score(rows.assign(pet=None)) - math.log(401)
    )


def test_numbers_beyond_those_seen_act_as_the_nearest_and_score_low(model):
    rows = pd.DataFrame({"kg": [12, 30, 1e3, 1e9]})
    assert (model.predict(rows, "pet") == "pony").all()
    assert (np.diff(model.score_samples(rows)) < 0).all()
    assert np.isfinite(model.score_samples(rows)).all()
    assert model.query("pet", "kg>1e6").idxmax() == "pony"


def test_odd_columns_are_reported():
    table = pets(40).assign(
        name=[f"pet {i}" for i in range(40)], row=range(40), owner_id=np.arange(40) ** 2, legs=4, home="farm"
    )
    table = table.assign(chip=math.nan, age=["3", "4"] * 19 + ["old", "5"], year=range(1980, 2020))
    with pytest.warns(TableWarning) as caught:
        model = quick(table)
    assert [str(each.message) for each in caught] == model.notes_
    assert [note.split("'")[1] for note in model.notes_] == [
        "name",
        "row",
        "owner_id",
        "chip",
        "age",
        "legs",
        "home",
    ]
    holed = table.mask(np.eye(*table.shape, dtype=bool))
    with pytest.warns(
        TableWarning, match="'row' looks like an identifier, so its missing cells stay missing"
    ):
        filled = model.impute(holed)
    left_out = ["name", "row", "owner_id", "chip"]
    assert filled[left_out].equals(holed[left_out])
    assert filled.drop(columns=left_out).notna().all(axis=None)
    assert (filled.legs[7], filled.home[8]) == (4, "farm")
    assert (model.sample(5, given=holed.iloc[0]).kg == holed.kg[0]).all()
    assert np.isfinite(model.score_samples(holed)).all()
    assert model.probability({"legs": 4, "home": "farm"}) == pytest.approx(1)
    with pytest.raises(ValueError, match="'name' looks like an identifier"):
        model.query("name")
    chosen = quick(table, kinds={"name": "category", "walks": "category", "kg": "ignored"})
    assert len(chosen.query("name")) == 40
    assert "kg" not in chosen.sample()


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (2, 4), (5, 2)])
def test_tiny_tables(shape):
    table = pets().iloc[: shape[0], : shape[1]]
    with pytest.warns(TableWarning, match="tiny"):
        model = TableModel(trees=2).fit(table)
    assert np.isfinite(model.score_samples(pets(20)[table.columns])).all()
    assert model.impute(table.mask(table.notna())).notna().all(axis=None)
    assert model.sample(9).notna().all(axis=None)


def test_rare_categories_share_a_state_and_keep_their_frequencies():
    model = quick(pd.DataFrame({"word": [f"w{i}" for i in range(300) for _ in range(2 + (i < 280))]}))
    chances = model.query("word")
    assert "45 rarest" in model.notes_[0]
    assert chances.sum() == pytest.approx(1)
    assert chances["w299"] == pytest.approx(2 / 880, rel=1e-4)
    assert model.query("word", "word=w299,w99")["w99"] == pytest.approx(0.6)


@pytest.mark.parametrize(("scale", "shift"), [(1e-200, 0), (1e200, 0), (1, 1e12), (1e-3, -5)])
def test_any_scale(scale, shift):
    z = np.random.default_rng(0).normal(size=200)
    model = quick(pd.DataFrame({"x": shift + scale * z, "sign": z > 0}))
    assert (model.describe("x")["mean"] - shift) / scale == pytest.approx(z.mean(), abs=0.05)
    assert model.score(pd.DataFrame({"x": shift + scale * z})) + math.log(scale) == pytest.approx(
        -1.3, abs=0.3
    )
    assert model.probability("sign=true", f"x>{shift + scale}") > 0.9


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo", "dateutil/Asia/Tokyo"])
def test_dates(zone, tmp_path):
    days = pd.date_range("2024-01-01", periods=120, tz=zone)
    table = pd.DataFrame({"day": days, "is_late": days.month > 2})
    partita.save(quick(table), tmp_path / "dates.partita")
    model = partita.load(tmp_path / "dates.partita")
    assert model.probability("day<2024-03-01") == pytest.approx(0.5, abs=0.02)
    assert model.query("day").sum() == pytest.approx(1)
    assert model.describe("day", "is_late=false")["mean"].month <= 2
    assert (model.sample(50, "day>=2024-04-01").day >= days[91]).all()
    filled = model.impute(table.assign(day=table.day.where(days.day > 1)))
    assert filled.dtypes.equals(table.dtypes)
    assert filled.day.notna().all()


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda m: m.query("pets"), "no column 'pets'"),
        (lambda m: m.query("kg", "pet=dgo"), "in 'pet', there is no category 'dgo'"),
        (lambda m: m.query("kg", "pet>cat"), "no order"),
        (lambda m: m.query("pet", "kg>heavy"), "'kg' takes finite numbers, got 'heavy'"),
        (lambda m: m.query("pet", "kg"), "a condition must be like"),
        (lambda m: m.query("pet", {"kg": (3, 4)}), "a range or a set"),
        (lambda m: m.query("pet", 3), "a condition must be text"),
        (lambda m: m.describe("pet"), "no mean"),
        (lambda m: m.sample(-1), "n_samples"),
        (lambda m: m.score(pets().assign(kg=math.inf)), "'kg' takes finite numbers, got inf"),
        (lambda m: m.score(pd.DataFrame({"a": [1]})), "must have some of the columns"),
        (lambda m: quick(pets()[:0]), "must have a row"),
        (lambda m: quick(pets()[["kg", "kg"]]), "'kg' twice"),
        (lambda m: quick(pets(), kinds={"kg": "real"}), "the kind of 'kg'"),
        (lambda m: quick(pets(), target="owner"), "no column 'owner'"),
        (lambda m: quick(pd.DataFrame({"a": [[1], [2]]})), "one number or label"),
        (lambda m: quick(pd.DataFrame({"id": range(30)})), "no column is left"),
    ],
)
def test_bad_input_names_its_cause(model, ask, message):
    with pytest.raises(ValueError, match=message):
        ask(model)


def test_what_could_be_meant_otherwise_is_reported(model):
    for condition in ("kg=3,5", "walks=1,000"):
        with pytest.warns(TableWarning, match="read as a set"):
            model.probability(condition)
    assert (
        "'Cat', 'cat' are taken as different" in quick(pd.DataFrame({"pet": ["cat", "Cat"] * 10})).notes_[0]
    )


def test_a_value_that_the_conditions_exclude_has_no_probability(model):
    assert model.query("walks", "walks>3").tolist() == [0, 0, 0, 0]


def test_impossible_conditions(model):
    assert model.probability("walks=1.5") == model.probability("pet=cat", "pet=dog") == 0
    with pytest.raises(ImpossibleError, match="no value of 'kg'"):
        model.sample(given=["kg>5", "kg<4"])
    with pytest.raises(NotFittedError):
        TableModel().sample()


def test_seeds_repeat_and_leave_the_global_generator_alone():
    before = torch.get_rng_state()
    with torch.inference_mode():
        first = quick(pets())
    assert torch.equal(torch.get_rng_state(), before)
    assert first.score(pets()) == quick(pets()).score(pets()) != quick(pets(), random_state=1).score(pets())
    assert first.sample(9, random_state=1).equals(first.sample(9, random_state=1))
    assert not first.sample(9).equals(first.sample(9))
    assert first.sample(0).shape == (0, 4)


def test_threads_change_no_answer_and_their_number_is_kept(model):
    rows, before = pets(200_000).assign(pet=None), torch.get_num_threads()
    try:
        results = []
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(model.impute(rows))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(before)
    assert results[0].equals(results[1])


def test_a_large_table_is_learnt_in_batches():
    table = pets(5000)
    model = TableModel(trees=1, units=6).fit(table)
    assert model.probability("pet=dog", "6<kg<8") == pytest.approx(
        (table.query("6 < kg < 8").pet == "dog").mean(), abs=0.03
    )


def test_saving_and_pickling_keep_every_answer(model, tmp_path):
    partita.save(model, tmp_path / "pets.partita")
    for copy in (partita.load(tmp_path / "pets.partita"), pickle.loads(pickle.dumps(model))):
        assert copy.get_params() == model.get_params()
        assert copy.score(pets()) == model.score(pets())
        assert copy.sample(9, "kg>5", 0).equals(model.sample(9, "kg>5", 0))


def test_a_file_that_lists_a_value_outside_its_state_is_refused(tmp_path):
    saved = archive.read(SAVED / "pets.partita", "model")
    next(own for own in saved.record["config"]["columns"] if own.get("listed"))["listed"][1] = 37558.0
    archive.write(tmp_path / "other.partita", "model", saved)
    with pytest.raises(ValueError, match="must make up its state"):
        partita.load(tmp_path / "other.partita")


def test_version_1_of_the_file_still_reads():
    """The files in saved/ are never rewritten."""
    model, expected = partita.load(SAVED / "pets.partita"), json.loads((SAVED / "pets.json").read_text())
    assert model.kinds_ == expected["kinds"]
    assert model.score_samples(pd.DataFrame(expected["rows"])).tolist() == pytest.approx(expected["scores"])


@pytest.mark.parametrize(
    ("estimator", "check"),
    list(estimator_checks_generator(TableModel(trees=1, units=2))),
    ids=lambda each: getattr(getattr(each, "func", each), "__name__", ""),
)
def test_scikit_learn_s_checks(estimator, check):
    check(estimator)


def test_threads_and_inference_mode_do_not_change_a_fit():
    table, threads, scores = (
        pd.DataFrame({"a": [*"xyz"] * 20, "b": np.arange(60) % 7}),
        torch.get_num_threads(),
        [],
    )
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            with torch.inference_mode(count > 1):
                scores.append(TableModel(trees=3).fit(table).score(table))
    finally:
        torch.set_num_threads(threads)
    assert scores[0] == scores[1]

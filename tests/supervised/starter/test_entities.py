"""init tells the units that rows share from codes and from quantities."""

import numpy as np
import pandas as pd
import pytest

SPELLINGS = {
    "counted": lambda unit: unit + 1,
    "scattered": lambda unit: unit * 7919 % 100_003,
    "text": lambda unit: [f"u{n:x}" for n in unit],
    "mail": lambda unit: [f"name{n}@example.org" for n in unit],
}


def visits(rng, n_units, each, shared_inputs=True, classes=True):
    unit = rng.permutation(np.repeat(np.arange(n_units), each))
    noise = rng.normal(size=(len(unit), 5))
    frame = pd.DataFrame(rng.normal(size=(n_units, 5))[unit] + 0.1 * noise if shared_inputs else noise).add_prefix("m")
    effect = rng.normal(size=n_units)[unit]
    return unit, frame.assign(y=(effect > 0).astype(int) if classes else effect + 0.4 * rng.normal(size=len(unit)))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("classes", [True, False])
@pytest.mark.parametrize(
    ("n_units", "each", "shared_inputs"), [(150, 6, True), (300, 2, True), (25, 40, True), (150, 5, False)]
)
def test_the_unit_is_found_under_any_name(init, rng, spelling, classes, n_units, each, shared_inputs):
    unit, frame = visits(rng, n_units, each, shared_inputs, classes)
    frame = frame.assign(age=rng.integers(20, 80, n_units)[unit], thing=SPELLINGS[spelling](unit))
    config = init(frame.assign(nurse_id=rng.integers(12, size=len(unit))))
    assert config["validation"]["group"] == "thing"
    assert config["data"]["types"] == {"nurse_id": "category"} and set(config["data"]["drop"]) <= {"thing"}


def test_a_unit_that_only_some_rows_repeat_is_found(init, rng):
    unit, frame = visits(rng, 500, np.where(np.arange(500) < 100, 2, 1))
    assert init(frame.assign(mail=SPELLINGS["mail"](unit)))["validation"]["group"] == "mail"


def test_of_nested_ids_the_group_is_the_coarsest_whose_members_are_alike(init, rng):
    litter, frame = visits(rng, 80, 8)
    pup = 2 * litter + frame.groupby(litter).cumcount().to_numpy() % 2
    frame = frame.assign(pup=SPELLINGS["text"](pup), litter=SPELLINGS["text"](litter), farm_id=litter % 10)
    config = init(frame)
    assert config["validation"]["group"] == "litter" and config["data"]["drop"] == ["pup"]


def test_a_dropped_id_is_still_the_group(init, rng):
    unit, frame = visits(rng, 100, 4)
    assert init(frame.assign(who=unit), "data.drop=[who]")["validation"]["group"] == "who"


@pytest.mark.parametrize("n_levels", [12, 70, 600])
@pytest.mark.parametrize("name", ["area", "shop_id"])
@pytest.mark.parametrize("spelling", ["scattered", "text"])
def test_a_code_that_many_rows_share_is_a_category(init, rng, n_levels, name, spelling):
    code = rng.integers(n_levels, size=25 * n_levels + 500)
    frame = pd.DataFrame({name: SPELLINGS[spelling](code), "rooms": rng.integers(1, 9, len(code))})
    frame[["north", "east"]] = rng.normal(size=(n_levels, 2))[code] + 0.01 * rng.normal(size=(len(code), 2))
    config = init(frame.assign(y=3 * rng.normal(size=n_levels)[code] + frame.rooms + rng.normal(size=len(code))))
    assert config["validation"]["group"] is None and config["data"]["drop"] == []
    assert config["data"]["types"] == ({name: "category"} if spelling == "scattered" else {})
    assert config["data"].get("max_categories", 100) >= n_levels


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("n_rows", [200, 3000])
def test_whole_quantities_are_neither_codes_nor_units(init, rng, noise, n_rows):
    frame = pd.DataFrame({"age": rng.integers(18, 80, n_rows), "hour": rng.integers(24, size=n_rows)})
    config = init(frame.assign(y=np.sin(frame.age / 8) + 0.3 * np.cos(frame.hour / 4) + rng.normal(0, noise, n_rows)))
    assert (config["validation"]["group"], config["data"]["types"], config["data"]["drop"]) == (None, {}, [])


def test_copied_rows_make_no_unit_of_a_measurement(init, rng):
    frame = pd.DataFrame(rng.integers(5000, size=(200, 5))).add_prefix("m").assign(y=rng.integers(2, size=200))
    config = init(pd.concat([frame] * 3).assign(id=range(600)))
    assert (config["validation"]["group"], config["data"]["types"], config["data"]["drop"]) == (None, {}, ["id"])


def test_a_serial_number_is_an_id_only_if_it_hides_copies(init, rng):
    frame = pd.DataFrame(rng.normal(size=(100, 4)), columns=[*"abcy"])
    assert init(frame.assign(n=range(500, 600)))["data"]["drop"] == []
    assert init(pd.concat([frame] * 2).assign(n=range(500, 700)))["data"]["drop"] == ["n"]


def test_a_code_that_nearly_fixes_a_quantity_is_still_an_input(init, rng):
    area = rng.integers(50, size=2000)
    frame = pd.DataFrame({"area": 3000 + area, "x": rng.normal(size=2000)})
    config = init(frame.assign(y=40 * rng.normal(size=50)[area] + frame.x))
    assert config["data"]["types"] == {"area": "category"} and config["validation"]["group"] is None


def test_an_empty_drop_keeps_every_column(init, rng):
    frame = pd.DataFrame({"id": range(100), "x": rng.normal(size=100), "y": rng.normal(size=100)})
    assert init(frame)["data"]["drop"] == ["id"] and init(frame, "data.drop=[]")["data"]["drop"] == []


def test_dates_with_gaps_and_a_unit_give_both_time_and_group(init, rng):
    unit, frame = visits(rng, 100, 6)
    start = pd.Timestamp("2020-01-01")
    frame["joined"] = start - pd.to_timedelta(rng.integers(900, size=100)[unit], "D")
    frame["seen"] = (start + pd.to_timedelta(rng.integers(300, size=600), "D")).where(rng.random(600) > 0.1)
    validation = init(frame.assign(who=unit))["validation"]
    assert (validation["group"], validation["time"]) == ("who", "seen")


@pytest.mark.parametrize("classes", [True, False])
def test_a_unit_with_fractional_ids_is_found(init, rng, classes):
    unit, frame = visits(rng, 90, 5, classes=classes)
    assert init(frame.assign(tag=unit / 10 + 7))["validation"]["group"] == "tag"


def test_a_dose_measured_three_times_is_no_unit(init, rng):
    dose = np.repeat(np.linspace(0, 10, 40), 3)
    frame = pd.DataFrame({"dose": dose, "x": rng.normal(size=120), "y": np.sin(dose) + rng.normal(0, 0.05, 120)})
    assert init(frame)["validation"]["group"] is None


def test_a_place_and_the_numbers_that_describe_it_are_inputs(init, rng):
    place = rng.integers(200, size=1200)
    frame = pd.DataFrame(rng.uniform(size=(200, 3))[place], columns=["income", "rain", "height"])
    frame = frame.assign(town=SPELLINGS["text"](place), y=rng.normal(size=200)[place] + rng.normal(0, 0.3, 1200))
    config = init(frame)
    assert config["validation"]["group"] is None and config["data"]["drop"] == []


def test_fractional_codes_are_categories(init, rng):
    frame = pd.DataFrame({"icd_code": rng.choice([250.1, 401.9, 428.22, 486], 200), "y": rng.normal(size=200)})
    assert init(frame)["data"]["types"] == {"icd_code": "category"}


@pytest.mark.parametrize(
    ("name", "values", "is_time"),
    [
        ("timestamp", 1_600_000_000 + 3600 * np.arange(240), True),
        ("created_at", 1_600_000_000_000 + 977 * np.arange(240), True),
        ("bytes", 1_600_000_000 + 3600 * np.arange(240), False),
        ("time", np.arange(240) / 10, False),
        ("year", np.tile(np.arange(2000, 2020), 12), True),
        ("year", 2000 + np.arange(240) * 7 % 20, False),
        ("snapshot", pd.date_range("2024-01-01", periods=8, freq="MS").repeat(30), True),
        ("date_of_birth", pd.date_range("1950-01-01", periods=240, freq="MS"), False),
    ],
)
def test_times_are_told_from_other_columns(init, rng, name, values, is_time):
    frame = pd.DataFrame({name: values, "x": rng.normal(size=240), "y": rng.normal(size=240)})
    assert init(frame)["validation"]["time"] == (name if is_time else None)


def test_a_full_panel_gets_a_larger_test_and_fewer_folds(init, rng):
    frame = pd.DataFrame({"week": pd.date_range("2024-01-01", periods=30, freq="W").repeat(30)})
    frame = frame.assign(customer=np.tile(range(30), 30), x=rng.normal(size=900), y=rng.normal(size=900))
    assert init(frame)["validation"] == {"group": "customer", "time": "week", "test_fraction": 0.3, "folds": 3}

"Forecasting, calendar steps, and tasks that start on different dates."

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reptile_nb import Reptile, ReptileError, TableTasks, load, mlp, verdict
from reptile_nb.cli import main
from reptile_nb.tables.files import read_table
from reptile_nb.tables.formatting import TableFormatter
from reptile_nb.tables.grid import Grid

MONTHS = pd.date_range("2015", periods=96, freq="MS")
FREQUENCIES = ["15min", "h", "D", "B", "W", "2W", "MS", "ME", "QS", "QE", "YS", "YE"]


def generate_shops(count, seed=0):
    "Return monthly sales of `count` shops that differ a thousandfold, with gaps, unequal lengths and a price effect."
    rng = np.random.default_rng(seed)
    frames = []
    for index in range(count):
        price = rng.uniform(0, 1, len(MONTHS))
        season = rng.normal(0, 0.2, 12)[MONTHS.month - 1]
        level = rng.uniform(0, 7)
        drift = rng.normal(0, 0.015, len(MONTHS)).cumsum()
        sales = np.exp(level + season + drift + rng.normal(-0.3 * price, 0.03))
        rows = pd.DataFrame({"shop": f"{seed}-{index}", "month": MONTHS, "price": price, "sales": sales})
        is_open = rows.index >= rng.integers(30)
        is_observed = (rng.random(len(MONTHS)) > 0.05) | (rows.index > 70)  # no gaps in the forecast period
        frames.append(rows[is_open & is_observed])
    return pd.concat(frames, ignore_index=True)


def generate_launches(count, seed):
    "Return 30 weeks of sales of `count` products, which follow the same curve from different launch dates."
    rng = np.random.default_rng(seed)
    weeks = np.arange(30)
    relative_age = (weeks + 1) / 4  # 1 at the peak
    frames = []
    for index in range(count):
        dates = pd.Timestamp("2020-01-06") + pd.to_timedelta(7 * (rng.integers(100) + weeks), "D")
        sold = rng.uniform(60, 200) * relative_age * np.exp(1 - relative_age) + 20 + rng.normal(0, 2.5, len(weeks))
        frames.append(pd.DataFrame({"product": f"{seed}-{index}", "date": dates, "sold": sold, "week": weeks}))
    return pd.concat(frames, ignore_index=True)


def fit_learner(table, x, y):
    "Fit a learner to the columns `x` and `y` of `table`, whose first column identifies the task."
    return Reptile(mlp(), iterations=20).fit(TableTasks(table, table.columns[0], x, y))


def forecast_sales(learner, table, first_month):
    "Hide the sales from `first_month` on, and return the predictions for those rows with the true sales."
    is_held_out = table["month"] >= first_month
    predictions = learner.predict(table.assign(sales=table["sales"].mask(is_held_out)))
    return predictions.assign(sales=table["sales"])[is_held_out]


def compute_log_error(forecasts):
    "Return the mean absolute log ratio of the predicted to the true sales in `forecasts`."
    return np.abs(np.log(forecasts["prediction"] / forecasts["sales"])).mean()


def compute_coverage(forecasts):
    "Return the fraction of the true sales in `forecasts` that lie within their prediction intervals."
    return forecasts["sales"].between(forecasts["lower"], forecasts["upper"]).mean()


def append_future_rows(table, time_column, step_count):
    "Return `table`, whose task is `site` and whose target is `y`, with `step_count` further rows per task."
    tasks = TableTasks(table, "site", time_column, "y")
    _, schema = tasks.prepared()
    raw_table = read_table(table, ["site"])
    grid = Grid.from_table(schema, raw_table, tasks.typed_rows, None, step_count)
    return TableFormatter(schema.parser, raw_table, grid.extend_rows(tasks.typed_rows), grid).to_text_frame()


@pytest.fixture(scope="module")
def learner():
    "A learner fitted to 30 shops up to the end of 2020."
    return fit_learner(generate_shops(30).query("month < '2021'"), ["month", "price"], "sales")


@pytest.mark.parametrize("shop_count, seed, first_month", [(30, 0, "2021"), (100, 1, "2021"), (100, 1, "2022")])
def test_forecasts_are_accurate_for_training_and_new_tasks(learner, shop_count, seed, first_month):
    forecasts = forecast_sales(learner, generate_shops(shop_count, seed), first_month)
    assert (forecasts["status"] == "ok").all()
    assert (forecasts["lower"] > 0).all()
    assert compute_log_error(forecasts) < 0.075  # the seasonal naive forecast has 0.13
    assert 0.85 < compute_coverage(forecasts) < 0.96

    relative_widths = (forecasts["upper"] - forecasts["lower"]) / forecasts["prediction"]
    width_by_month = relative_widths.groupby(forecasts["month"]).mean()
    assert width_by_month.iloc[-1] > 1.2 * width_by_month.iloc[0]


def test_forecast_matches_across_predict_adapt_and_load(learner, tmp_path):
    table = generate_shops(5, 2)
    shop = table.query("shop == '2-3'")
    expected = forecast_sales(learner, table, "2022").query("shop == '2-3'")

    # Neither saving, nor the row order, nor the other tasks in the table affect the forecast.
    learner.save(tmp_path / "m.reptile")
    reversed_forecasts = forecast_sales(load(tmp_path / "m.reptile"), shop[::-1], "2022")
    pd.testing.assert_frame_equal(reversed_forecasts[::-1], expected)

    for method in ("prior", "gradient"):
        fit = learner.adapt(shop.query("month < '2022'"), method=method)
        actual = [fit.predict(expected), *fit.interval(expected)]
        np.testing.assert_allclose(actual, expected[["prediction", "lower", "upper"]].T)
    fraction_below_upper = (fit.sample(expected, 2000) < expected["upper"].to_numpy()).mean()
    assert 0.92 < fraction_below_upper < 0.98
    assert not fit.unfamiliar


def test_status_reason_identifies_cause(learner):
    def get_reasons(table, **options):
        "Return the `status_reason` of the rows that `predict` appends to `table`."
        return learner.predict(table, **options)[len(table) :]["status_reason"].tolist()

    shop = generate_shops(1, 3)
    assert get_reasons(shop, ahead=2) == ["", ""]
    assert get_reasons(shop, at=["2023-06-01", "2040-01-01"]) == ["", "dates"]
    assert get_reasons(shop[-3:], ahead=1) == ["dates"]  # too few observations
    assert get_reasons(shop[-8:], ahead=1) == ["dates"]  # none in the same month of the year
    assert get_reasons(shop.assign(price=9), ahead=1) == ["inputs"]

    sales_with_outlier = shop["sales"].mask(shop.index == shop.index[-5], 1e6)
    assert get_reasons(shop.assign(sales=sales_with_outlier), ahead=1) == ["values"]
    assert learner.predict(shop.assign(sales=np.nan), ahead=1)["status"].iloc[-1] == "no_known_points"


@pytest.mark.parametrize(
    "factor, first_shifted_month", [(2, "2021-12"), (2, "2021-10"), (0.5, "2021-10"), (2, "2021-07"), (2, "2021-01")]
)
def test_ok_forecasts_cover_a_level_shift(learner, factor, first_shifted_month):
    table = generate_shops(40, 4)
    table["sales"] *= np.where(table["month"] >= first_shifted_month, factor, 1)
    forecasts = forecast_sales(learner, table, "2022")
    is_ok = forecasts["status"] == "ok"
    assert is_ok.mean() > 0.9
    assert compute_coverage(forecasts[is_ok]) > 0.83


def test_repeated_rows_do_not_change_forecasts(learner):
    table = generate_shops(3, 4)
    expected = forecast_sales(learner, table, "2022").drop(columns="known_points")
    repeated_table = table.loc[table.index.repeat(10)].reset_index(drop=True)
    actual = forecast_sales(learner, repeated_table, "2022").drop(columns="known_points")[::10]
    pd.testing.assert_frame_equal(actual.set_axis(expected.index), expected)


def test_short_series_get_constant_flagged_predictions():
    rng = np.random.default_rng(0)
    years = np.arange(2000.0, 2006)
    heights = rng.normal(size=(30, 1)) + rng.normal(1, 0.2, (30, 1)) * (years - 2000) + rng.normal(0, 0.05, (30, 6))
    table = pd.DataFrame({"tree": np.repeat(range(30), 6), "year": np.tile(years, 30), "height": heights.ravel()})
    learner = fit_learner(table, "year", "height")
    assert "predictions stay constant" in repr(learner)

    predictions = learner.predict(table[:6], at=[2005, 2005.1, 2008, 2030])[6:]
    assert predictions["status_reason"].tolist() == ["", "dates", "dates", "dates"]
    np.testing.assert_allclose(predictions["prediction"], heights[0, -1], atol=0.15)
    linear_trend = np.polyval(np.polyfit(years, heights[0], 1), predictions["year"])
    assert (predictions["upper"] > linear_trend).all()


def test_cli_backtests_and_forecasts_after_training_range(learner, tmp_path, capsys):
    model_path = str(tmp_path / "m.reptile")
    table_path = str(tmp_path / "t.csv")
    learner.save(model_path)
    shops = generate_shops(30)
    for table, expected_status in [(shops, 0), (shops.query("month > '2022'"), 2), (shops.query("month < '2021'"), 2)]:
        table.to_csv(table_path, index=False)
        assert main(["evaluate", model_path, table_path]) == expected_status
    stdout, stderr = capsys.readouterr()
    assert "Backtest of sales on 30 tasks" in stdout
    assert "meta-learning helps" in stdout
    assert "last_season" in stdout
    assert "later rows" in stderr

    assert main(["predict", model_path, table_path, "--ahead", "2", "--strict"]) in (0, 1)
    appended_rows = pd.read_csv(io.StringIO(capsys.readouterr().out))[-60:]
    assert appended_rows["month"].tolist() == ["2021-01-01", "2021-02-01"] * 30
    assert (appended_rows["status"] == "ok").all()


@pytest.mark.parametrize("long_task_count", [1, 15])
def test_longer_tasks_do_not_degrade_other_forecasts(long_task_count):
    table = generate_shops(30).drop(columns="price")
    is_long_task = table["shop"].isin(table["shop"].unique()[:long_task_count])
    learner = fit_learner(table[is_long_task | (table["month"] < "2022")], "month", "sales")
    forecasts = forecast_sales(learner, table[~is_long_task], "2022")
    assert compute_log_error(forecasts) < 0.11
    assert 0.83 < compute_coverage(forecasts) < 0.97


def test_dates_in_same_month_get_same_forecast(learner):
    predictions = learner.predict(generate_shops(1), at=["2023-02-01", "2023-02-28", "2023-03-01"])
    february_start, february_end, march_start = predictions["prediction"].iloc[-3:]
    assert february_start == february_end != march_start


@pytest.mark.parametrize(
    "dates, expected_next_date",
    [
        ([202210, 202211, 202212], 202301),
        (["20230628", "20230629", "20230630"], "20230701"),
        (["2021Q2", "2021Q3", "2021Q4"], "2022Q1"),
        (["31/10/2022", "30/11/2022", "31/12/2022"], "31/01/2023"),
        ([f"2024-03-{day} 00:00:00+01:00" for day in (22, 23, 24)], "2024-03-25 00:00:00+01:00"),
    ],
)
def test_appended_dates_keep_input_format(dates, expected_next_date):
    table = pd.DataFrame({"site": np.repeat(range(4), 3), "date": dates * 4, "y": 1.0})
    assert append_future_rows(table, "date", 1)["date"][len(table)] == expected_next_date


def test_tasks_with_different_start_dates_are_aligned_by_age():
    train_table = generate_launches(40, 0)
    test_table = generate_launches(40, 1)
    test_table["date"] += pd.Timedelta(weeks=90)  # most tasks now extend past the last training date
    learner = fit_learner(train_table, "date", "sold")

    support_values = test_table["sold"].where(test_table["week"].between(1, 4))
    predictions = learner.predict(test_table.assign(sold=support_values))
    assert np.sqrt(np.mean((predictions["prediction"] - test_table["sold"]) ** 2)) < 3
    assert (predictions["status"] == "ok").mean() > 0.94
    assert (predictions["date"] == test_table["date"]).all()

    fit = learner.adapt(predictions[:5])
    np.testing.assert_allclose(fit.predict(test_table[:30]), predictions["prediction"][:30])
    crossing = fit.crossing(predictions["prediction"][10], test_table[5:30])
    assert test_table["date"][8] < crossing.median < test_table["date"][12]

    assert (learner.predict(train_table[:30])["status"] == "ok").all()
    task_without_first_rows = train_table[20:30]
    assert (learner.predict(task_without_first_rows)["status_reason"] == "dates").all()
    assert "aligned by age" in repr(verdict(learner, TableTasks(train_table, "product", "date", "sold")))
    with pytest.raises(ReptileError, match="count from their first date"):
        learner.adapt([], [])


@pytest.mark.filterwarnings("ignore:.*lacking an input or a target")
def test_leading_missing_values_do_not_shift_task_start():
    launches = generate_launches(12, 0).drop(columns="week")
    wide_table = launches.pivot(index="product", columns="date", values="sold")
    padded_table = wide_table.stack().rename("sold").reset_index()  # every product has a row for every date
    learner = fit_learner(padded_table, "date", "sold")
    predictions = learner.predict(padded_table).dropna(subset="sold")
    np.testing.assert_allclose(predictions["prediction"], predictions["sold"], atol=10)


@given(
    st.sampled_from(FREQUENCIES),
    st.integers(0, 4000),
    st.sampled_from([None, "America/New_York", "Europe/Berlin", "Asia/Tokyo"]),
)
def test_ahead_matches_pandas_date_range(frequency, day_offset, time_zone):
    start_date = pd.Timestamp("2010") + pd.Timedelta(days=day_offset)
    dates = pd.date_range(start_date, periods=220, freq=frequency, tz=time_zone)
    lengths = [15, 16, 17, 18]
    table = pd.concat(
        pd.DataFrame({"site": site, "when": dates[:length], "y": 1.0}) for site, length in enumerate(lengths)
    )
    appended_dates = append_future_rows(table, "when", 200)["when"][len(table) :]
    assert appended_dates.tolist() == [date for length in lengths for date in dates[length : length + 200]]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"ahead": 0}, "ahead must be"),
        ({"ahead": 10**8}, "fewer steps"),
        ({"ahead": 1, "at": ["2024-01-01"]}, "not both"),
        ({"at": "2024-01-01:2025-01-01:1m"}, "min, h, D"),
    ],
)
def test_predict_rejects_invalid_ahead_or_at(learner, options, message):
    with pytest.raises(ReptileError, match=message):
        learner.predict(generate_shops(1), **options)


@pytest.mark.parametrize(
    "start, stop, step, frequency", [("2023-01-01", "2024-01-01", "1M", "MS"), ("2023-06-30", "2024-12-31", "1Q", "QE")]
)
def test_at_accepts_calendar_steps(learner, start, stop, step, frequency):
    appended_months = learner.predict(generate_shops(1)[-1:], at=f"{start}:{stop}:{step}")["month"][1:]
    assert appended_months.tolist() == pd.date_range(start, stop, freq=frequency).tolist()


@pytest.mark.parametrize("frequency, length", [("MS", 24), ("B", 300)])
def test_ahead_follows_time_zone_of_utc_offsets(frequency, length):
    dates = pd.date_range("2022", periods=length + 100, freq=frequency, tz="Europe/Berlin").astype(str)
    table = pd.DataFrame({"site": np.repeat(range(4), length), "when": [*dates[:length]] * 4, "y": 1.0})
    assert append_future_rows(table, "when", 100)["when"][-100:].tolist() == dates[length:].tolist()


def test_daily_pattern_follows_clock_change(tmp_path):
    hours = pd.date_range("2024-03-18", "2024-04-01 23:00", freq="h", tz="Europe/Berlin")
    rng = np.random.default_rng(0)
    table = pd.concat(
        pd.DataFrame({"site": site, "hour": hours, "load": rng.normal(20 + site + 10 * (hours.hour == 8), 0.1)})
        for site in range(6)
    )
    history = table[table["hour"] < "2024-03-31"]
    fit_learner(history, "hour", "load").save(tmp_path / "load.reptile")
    learner = load(tmp_path / "load.reptile")

    history = history[history["site"] == 0]
    forecast = learner.predict(history, ahead=47)[len(history) :]
    assert forecast["hour"].tolist() == hours[-47:].tolist()
    np.testing.assert_allclose(forecast["prediction"], table[table["site"] == 0]["load"][-47:], atol=1)
    np.testing.assert_allclose(learner.adapt(history).predict(forecast[["hour"]]), forecast["prediction"], atol=0.01)

    months = learner.predict(history, at="2025-01-01T00:00+01:00:2025-12-01T00:00+01:00:1M")["hour"][len(history) :]
    assert months.tolist() == pd.date_range("2025", periods=12, freq="MS", tz="Europe/Berlin").tolist()
    assert learner.predict(history, at="2025-01-01:2025-12-01:1M")["hour"][len(history) :].equals(months)

    frame = TableTasks(history, "site", "hour", "load").frame
    assert learner.predict(frame, ahead=1)["hour"].iloc[-1] == forecast["hour"].iloc[0]
    naive_hours = history["hour"].dt.tz_localize(None)
    for naive_history in (history.assign(hour=naive_hours), history.assign(hour=naive_hours.astype(str))):
        naive_tasks = TableTasks(naive_history, "site", "hour", "load")
        for method, argument in [
            (learner.predict, naive_history),
            (learner.adapt, naive_history),
            (learner.adapt(history).predict, naive_history[["hour"]]),
            (learner.evaluate, naive_tasks),
        ]:
            with pytest.raises(ReptileError, match="no time zone, but training was in Europe/Berlin"):
                method(argument)

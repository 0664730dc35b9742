"Binary targets, log-transformed targets with zeros, exact decoding of zero, and time inputs."

import numpy as np
import pandas as pd
import pytest
from conftest import generate_sensor_table
from hypothesis import given
from hypothesis import strategies as st

from reptile_nb import Reptile, ReptileError, TableTasks, load, mlp
from reptile_nb.cli import main
from reptile_nb.learner.state import describe_targets
from reptile_nb.playground import SupportPlot
from reptile_nb.preprocessing.scalers import Scaler, ScalingTransformer, fit_scaler
from reptile_nb.preprocessing.transformer import TargetSpec
from reptile_nb.serialization.schema_format import deserialize_schema, serialize_schema
from reptile_nb.tables.tasks import read_tasks_with_schema
from reptile_nb.tasks.arrays import infer_target_specs

IS_POSITIVE = (generate_sensor_table(8)["drift"] > 15).to_numpy()


def make_table(targets, prefix="s"):
    "Return a table of 8 sensors whose `drift` is `targets`."
    return generate_sensor_table(8, prefix=prefix).assign(drift=targets)


def make_binary_table(negative, positive, prefix="s"):
    "Return a table whose target is `positive` in the rows of `IS_POSITIVE`, and `negative` in the others."
    return make_table(np.where(IS_POSITIVE, positive, negative), prefix)


def create_tasks(table, **options):
    "Return the `TableTasks` of a sensor table."
    return TableTasks(table, "sensor", "hour", "drift", **options)


def encode_targets(schema, *values):
    "Return the target `values` as `schema` encodes them, shape `(len(values),)`."
    _, y = schema.transform_support(list(range(len(values))), list(values), None)
    return y.ravel()


@pytest.mark.parametrize("table_format", ["frame", "csv", "xlsx", "parquet"])
@pytest.mark.parametrize(
    "labels", [("no", "YES"), ("N", "y"), ("False", "true"), (False, True), (0, 1), ("Fail", "pass")]
)
def test_binary_target_is_encoded_as_unscaled_zero_and_one(tmp_path, table_format, labels):
    table = make_binary_table(*labels)
    if table_format != "frame":
        write_table = {"csv": table.to_csv, "xlsx": table.to_excel, "parquet": table.to_parquet}[table_format]
        table = tmp_path / f"table.{table_format}"
        write_table(table, index=False)
    tasks = create_tasks(table)
    assert tasks.frame["drift"].tolist() == IS_POSITIVE.tolist()
    assert "drift (yes/no: the probability of " in repr(tasks)
    _, schema = tasks.prepared()
    assert encode_targets(schema, *labels, 0, 1).tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("labels", [(0, 1), ("no", "yes"), (False, True)])
def test_boolean_labels_are_interchangeable(labels):
    _, schema = create_tasks(make_binary_table(*labels)).prepared()
    assert encode_targets(schema, "Y", "false", True, "0").tolist() == [1, 0, 1, 0]
    for other_labels in [("n", "y"), (0, 1)]:
        encoded_tasks, _ = create_tasks(make_binary_table(*other_labels)).prepared(schema)
        assert encoded_tasks.y.sum() == IS_POSITIVE.sum()
    for value, message in [(2, "from 0 to 1"), ("-1", "from 0 to 1"), ("yse", 'neither "no" nor "yes"')]:
        with pytest.raises(ReptileError, match=f'row 2: drift is "{value}".*{message}'):
            encode_targets(schema, 1, value)
    with pytest.raises(ReptileError, match="from 0 to 1"):
        create_tasks(make_binary_table(0, 2)).prepared(schema)
    with pytest.raises(ReptileError, match="other columns or kinds"):
        create_tasks(make_binary_table("alive", "dead")).prepared(schema)


@pytest.mark.parametrize("labels", [("no", "yes"), ("fail", "pass")])
@pytest.mark.parametrize("third_label", ["maybe", "2"])
def test_third_label_is_rejected_with_line_number(tmp_path, labels, third_label):
    table = make_binary_table(*labels).astype(str)
    table.loc[5, "drift"] = third_label
    table.to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(ReptileError, match=f'line 7: drift is "{third_label}"'):
        create_tasks(tmp_path / "table.csv")


@pytest.mark.parametrize("codes", [(1, 2), (-1, 1), (0, 100), (0.1, 0.7)])
def test_two_numbers_are_a_binary_target(codes):
    low, high = codes
    tasks = create_tasks(make_binary_table(low, high))
    assert f"from {low} for no to {high} for yes" in repr(tasks)
    assert set(tasks.frame["drift"]) == {low, high}
    encoded_tasks, schema = tasks.prepared()
    assert infer_target_specs(encoded_tasks, schema) == [TargetSpec("yes/no", 0)]
    assert encode_targets(schema, low, high).tolist() == [0, 1]
    assert deserialize_schema(serialize_schema(schema)) == schema
    with pytest.raises(ReptileError, match=f"must be from {low} to {high}"):
        encode_targets(schema, high + 1)


def test_two_numbers_are_described_and_plotted_in_their_own_units():
    state = Reptile(mlp(), iterations=2).fit(create_tasks(make_binary_table(1, 2))).learned
    assert "either 1 or 2, so the predictions are expected values" in describe_targets(state)[0]
    plot = SupportPlot(state, np.zeros((0, 1)), np.zeros((0, 1)))
    plot.add_point(2, 1.2)
    plot.add_point(5, 1.8)
    assert plot.to_vertical(plot.y).tolist() == [1, 2]


def test_new_tasks_may_have_single_label():
    tasks = create_tasks(make_binary_table("fail", "pass"))
    assert 'the probability of "pass"' in repr(tasks)
    _, schema = tasks.prepared()
    new_table = make_binary_table("fail", "fail", "n").assign(hour=np.arange(100.0, 180))
    new_tasks = read_tasks_with_schema(new_table, schema)
    assert new_tasks.count == 8
    assert not new_tasks.frame["drift"].any()


def test_output_keeps_binary_labels_and_survives_round_trip(tmp_path):
    model_path = str(tmp_path / "model.reptile")
    input_path, first_path, second_path = (str(tmp_path / f"{stem}.csv") for stem in ("input", "first", "second"))
    Reptile(mlp(), prior=False).fit(create_tasks(make_binary_table("no", "yes")), iterations=2).save(model_path)
    table = pd.DataFrame({"sensor": "n", "hour": [0, 1, 2, 3], "drift": ["No", "TRUE", "1", None]})
    table.to_csv(input_path, index=False)
    assert main(["predict", model_path, input_path, "--out", first_path, "--at", "4"]) == 0
    assert main(["predict", model_path, first_path, "--out", second_path]) == 0

    first_output = pd.read_csv(first_path)
    assert first_output["drift"][:3].tolist() == ["No", "TRUE", "1"]
    assert set(first_output["known_points"]) == {3}
    np.testing.assert_allclose(first_output["prediction"], pd.read_csv(second_path)["prediction"])
    assert load(model_path).predict(table)["drift"].equals(table["drift"])


@pytest.mark.parametrize(
    ("options", "kind"),
    [({}, "count"), ({"bounds": (0, 99)}, "count"), ({"bounds": (-1, None)}, "number"), ({"log_y": True}, "number")],
)
def test_options_override_target_kind(options, kind):
    assert f"drift ({kind})" in repr(create_tasks(make_table(np.arange(80) % 3 + 3), **options))


@pytest.mark.parametrize(("low", "high", "shift"), [(0, 7, 1), (2, 7, 1), (0, 0.5, 0.25), (0.5, 7, 0)])
def test_log_y_shifts_zeros_and_decodes_to_non_negative_values(low, high, shift):
    encoded_tasks, schema = create_tasks(make_binary_table(low, high), log_y=True).prepared()
    assert schema.target_encoder.log_shift == shift
    assert np.isfinite(encoded_tasks.y).all()
    assert schema.inverse_transform_targets(np.array([[-1e3]])) >= 0
    decoded = schema.inverse_transform_targets(encode_targets(schema, low, high))
    np.testing.assert_allclose(decoded, [low, high], atol=1e-12)
    with pytest.raises(ReptileError, match=r"row 2: .* no negative"):
        encode_targets(schema, 1, -0.1)


def test_target_domain_includes_held_out_tasks():
    "The only zero of a log-transformed target, or the only 2 among zeros and ones, is in a held-out task."
    is_last_row = np.arange(80) == 79
    for tasks in (
        create_tasks(make_table(np.where(is_last_row, 0, IS_POSITIVE + 0.5)), log_y=True),
        create_tasks(make_table(np.where(is_last_row, 2, IS_POSITIVE))),
    ):
        train, test = tasks.split(2, by="latest")
        _, schema = train.prepared()
        encoded_test, _ = test.prepared(schema)
        assert np.isfinite(encoded_test.y).all()


@given(st.floats(-1e9, 1e9), st.floats(1e-6, 1e9), st.floats(0, 10))
def test_zero_is_decoded_exactly(center, scale, offset):
    _, schema = create_tasks(make_table(center + scale * (np.arange(80) % 3)), keep_outliers=True).prepared()
    for transformer in (
        schema,
        ScalingTransformer(Scaler(), Scaler(np.array([center]), np.array([scale]))),
        ScalingTransformer(Scaler(), Scaler()),
    ):
        _, encoded_zero = transformer.transform_support([1.0], [0.0], ((1,), (1,)))
        assert encoded_zero.ravel().tolist() == transformer.get_encoded_zeros(1).tolist()
        assert transformer.inverse_transform_targets(encoded_zero) == 0
        assert transformer.inverse_transform_targets(np.nextafter(encoded_zero, np.inf)) >= 0
        assert transformer.inverse_transform_targets(encoded_zero + offset) >= 0


def test_imbalanced_binary_array_target_is_not_scaled():
    y = np.column_stack([np.arange(1000) == 0, np.arange(1000.0)])
    np.testing.assert_equal(fit_scaler(y, 1, is_target=True).transform(y)[:, 0], y[:, 0])


def test_month_headers_are_time_axis():
    month_table = pd.DataFrame({"site": ["a", "b"], "Jan": [1, 2], "Feb": [3, 4]})
    number_table = month_table.rename(columns={"Jan": "400", "Feb": "500"})
    assert TableTasks(month_table, "site", "x", "y").schema.has_time_axis
    assert not TableTasks(number_table, "site", "x", "y").schema.has_time_axis

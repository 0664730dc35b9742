"""Differential tests against Keras: a learner takes the same steps as plain Keras, or raises an error before training.

The optimizers, schedules and losses are enumerated from Keras's modules, so a class that Keras adds is tested too.
"""

import inspect
from functools import partial
from itertools import batched

import numpy as np
import pytest
from conftest import mark_slow_except

from reptile_nb import FOMAML, MAML, Reptile, ReptileError, Tasks, load
from reptile_nb.backend import keras, tf
from reptile_nb.backend.losses import split_heads
from reptile_nb.tasks.base import Batch
from reptile_nb.train.network import Network, flatten_weights
from reptile_nb.train.optimizers import StatelessOptimizer

layers = keras.layers
losses = keras.losses
optimizers = keras.optimizers
schedules = keras.optimizers.schedules
register_serializable = keras.saving.register_keras_serializable("oracle")

STEP_COUNT = 3
BATCH_SIZE = 8
TASK_SIZES = (BATCH_SIZE, 5, 3)  # two training tasks and a test task; the shorter ones are padded to `BATCH_SIZE`


def find_subclasses(module, base_class):
    "Return the proper subclasses of `base_class` in `module`, by name."
    return {
        name: value
        for name, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, base_class) and value is not base_class
    }


class RoundRobinTasks(Tasks):
    "A task set that yields its tasks in order instead of sampling them."

    def __init__(self, tasks):
        "Store `tasks`, a list of `(x, y)` pairs."
        self.tasks = tasks

    def draw(self, count, points, rng):
        "Return the first `count` tasks, cyclically, each padded to `points` points by repetition."
        tasks = [self.tasks[index % len(self.tasks)] for index in range(count)]
        batch_x = np.stack([x[np.arange(points) % len(x)] for x, _ in tasks])
        batch_y = np.stack([y[np.arange(points) % len(y)] for _, y in tasks])
        target_shape = batch_y.shape[2:] or (1,)
        sizes = np.array([min(points, len(x)) for x, _ in tasks])
        return Batch(batch_x, batch_y.reshape(count, points, *target_shape), sizes)


def make_normal_sampler(*shape):
    "Return a function of `(rng, count)` that samples standard normal points of this `shape`."
    return lambda rng, count: rng.normal(size=(count, *shape))


def make_uniform_sampler(*shape):
    "Return a function of `(rng, count)` that samples points of this `shape` from 0.1 to 0.9."
    return lambda rng, count: rng.uniform(0.1, 0.9, (count, *shape))


def make_integer_sampler(low, high, *shape):
    "Return a function of `(rng, count)` that samples integer points of this `shape` from `low` to `high - 1`."
    return lambda rng, count: rng.integers(low, high, (count, *shape))


def build_sequential(*model_layers, input_shape=(2,)):
    "Return a built `Sequential` model of `model_layers`."
    return keras.Sequential([keras.Input(input_shape), *model_layers])


def build_mlp(output_count=1, activation=None):
    "Return a dense model with the layers `hidden` and `head`."
    hidden = layers.Dense(4, "tanh", name="hidden")
    return build_sequential(hidden, layers.Dense(output_count, activation, name="head"))


def build_sgd():
    "Return the default inner optimizer of these tests."
    return optimizers.SGD(0.03)


def assert_all_close(actual, expected):
    "Assert that the nested arrays `actual` and `expected` agree up to float32 rounding."
    for actual_leaf, expected_leaf in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=2e-4, atol=2e-5)


def train_with_keras(model, optimizer, loss, x, y):
    "Train `model` in place for `STEP_COUNT` eager steps on `x` and `y`, and return the last loss."
    output_sizes = [output.shape[-1] for output in keras.tree.flatten(model(x))]
    targets = np.split(y, np.cumsum(output_sizes)[:-1], 1) if len(output_sizes) > 1 else y
    model.compile(optimizer, loss, run_eagerly=True, auto_scale_loss=False)
    for _ in range(STEP_COUNT):
        logs = model.train_on_batch(x, targets, return_dict=True)
        model.reset_metrics()
    optimizer.finalize_variable_values(model.trainable_weights)  # as at the end of `fit`
    return logs["loss"]


def assert_matches_keras(
    directory,
    build_model=build_mlp,
    sample_x=None,
    sample_y=None,
    loss="mse",
    build_optimizer=build_sgd,
    resets_per_task=False,
    compare_predictions=True,
    save_error=None,
):
    """Train on two tasks and adapt to a third, with a learner and with Keras, and compare weights and outputs.

    The learner is also compared after saving to `directory` and loading, unless saving must fail with `save_error`.
    """
    keras.utils.set_random_seed(0)
    model = build_model()
    rng = np.random.default_rng(0)
    sample_x = sample_x or make_normal_sampler(*model.input_shape[1:])
    sample_y = sample_y or make_normal_sampler(*model.output_shape[1:])
    tasks = [(np.float32(sample_x(rng, size)), np.float32(sample_y(rng, size))) for size in TASK_SIZES]
    *training_tasks, (support_x, support_y) = tasks

    learner = Reptile(
        model,
        loss=loss,
        inner_optimizer=build_optimizer(),
        prior=False,
        inner_steps=STEP_COUNT,
        batch_size=BATCH_SIZE,
        train_shots=BATCH_SIZE,
        meta_batch=1,
        outer_step=1,
    ).fit(RoundRobinTasks(training_tasks), 2)
    learners = [learner]
    path = directory / "model.reptile"
    if save_error is None:
        learner.save(path)
        learners.append(load(path))
    else:
        with pytest.raises(ReptileError, match=save_error):
            learner.save(path)

    shared_optimizer = build_optimizer()

    def train_reference(x, y):
        "Train the Keras model on one task, and return its last loss."
        return train_with_keras(model, build_optimizer() if resets_per_task else shared_optimizer, loss, x, y)

    assert_all_close(list(learner.history["loss"]), [train_reference(x, y) for x, y in training_tasks])
    for learner in learners:
        assert_all_close(learner.model.get_weights(), model.get_weights())
        assert_all_close(learner.model(support_x), model(support_x))

    train_reference(support_x, support_y)
    query_x, _ = training_tasks[0]
    expected = np.hstack([np.reshape(output, (len(query_x), -1)) for output in keras.tree.flatten(model(query_x))])
    for learner in learners:
        fit = learner.adapt(support_x, support_y, steps=STEP_COUNT)
        assert_all_close(fit._model.adapted.networks.weights[0], flatten_weights(model.trainable_variables))
        if compare_predictions:
            assert_all_close(fit.predict(query_x).reshape(len(query_x), -1), expected)


def assert_fit_rejects(message_pattern, model=None, **settings):
    "Assert that fitting a learner with `model` and `settings` raises an error that matches `message_pattern`."
    model = model or build_mlp()
    task = (np.ones((4, *model.input_shape[1:])), np.ones((4, 1)))
    with pytest.raises(ReptileError, match=message_pattern):
        Reptile(model, prior=False, **settings).fit([task], 1)


CONSTANT_TASKS = [(np.ones((2, 2)), np.ones(2))]

# Optimizers

UNSUPPORTED_OPTIMIZERS = {
    "ScheduleFreeAdamW": optimizers.ScheduleFreeAdamW,
    "LossScaleOptimizer": lambda: optimizers.LossScaleOptimizer(build_sgd()),
    "MultiOptimizer": lambda: optimizers.MultiOptimizer(optimizers.OptimizerMap(build_sgd())),
}
OPTIMIZER_CLASSES = {
    name: optimizer_class
    for name, optimizer_class in find_subclasses(optimizers, optimizers.Optimizer).items()
    if name not in UNSUPPORTED_OPTIMIZERS
}
DECAYING_STATE_OPTIMIZERS = "SGD Adam AdamW Adamax Nadam RMSprop Adadelta Lion Lamb Muon".split()


@pytest.mark.parametrize("name", mark_slow_except(OPTIMIZER_CLASSES, "Adam", "Adagrad"))
def test_optimizer_matches_keras(name, tmp_path):
    assert_matches_keras(
        tmp_path,
        build_optimizer=partial(OPTIMIZER_CLASSES[name], learning_rate=0.01),
        resets_per_task=name not in DECAYING_STATE_OPTIMIZERS,
    )


def get_nondefault_options(option, default):
    "Return optimizer arguments that change `option` from its `default`, with any others that it depends on."
    special_cases = {
        "ema_momentum": {"use_ema": True, "ema_momentum": 0.5},
        "ema_overwrite_frequency": {"use_ema": True, "ema_overwrite_frequency": 2},
        "exclude_layers": {"exclude_layers": ["hidden"]},
        "loss_scale_factor": {"loss_scale_factor": 1024},
        "nesterov": {"nesterov": not default, "momentum": 0.5},
    }
    if option in special_cases:
        return special_cases[option]
    if isinstance(default, bool):
        return {option: not default}
    if isinstance(default, int):
        return {option: default + 2}
    return {option: 0.7 * default if default else 0.3}


@pytest.mark.parametrize("name", mark_slow_except(OPTIMIZER_CLASSES, "SGD", "Adam"))
def test_every_optimizer_option_matches_keras(name):
    optimizer_class = OPTIMIZER_CLASSES[name]
    model = build_sequential(
        layers.Dense(3, name="embedding"), layers.Dense(2, name="hidden"), layers.Dense(2, name="head")
    )
    variables = model.trainable_variables
    initial_weights = model.get_weights()
    for option, parameter in inspect.signature(optimizer_class).parameters.items():
        if option in ("name", "kwargs", "learning_rate", "gradient_accumulation_steps"):
            continue
        options = {"learning_rate": 0.05} | get_nondefault_options(option, parameter.default)
        model.set_weights(initial_weights)
        stateless = StatelessOptimizer(optimizer_class(**options), variables)
        reference = optimizer_class(**options)
        weights = flatten_weights(variables)
        state = stateless.create_state(weights)
        for _ in range(STEP_COUNT):
            weights, state = stateless.apply_gradient(weights, stateless.loss_scale * tf.cos(weights), state)
            reference.apply([reference.scale_loss(tf.cos(variable)) for variable in variables], variables)
        reference.finalize_variable_values(variables)
        if reference.use_ema:
            weights = stateless.get_moving_average(state)
        np.testing.assert_allclose(weights, flatten_weights(variables), rtol=1e-4, atol=1e-6, err_msg=str(options))


def build_adamw_without_bias_decay():
    "Return an AdamW optimizer that excludes biases from weight decay."
    optimizer = optimizers.AdamW(0.01, weight_decay=2.0)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@register_serializable
class LinearWarmup(schedules.LearningRateSchedule):
    "A custom schedule that reaches `peak_rate` after `STEP_COUNT` steps."

    def __init__(self, peak_rate):
        self.peak_rate = peak_rate

    def __call__(self, step):
        return self.peak_rate * tf.cast(step + 1, tf.float32) / STEP_COUNT

    def get_config(self):
        return {"peak_rate": self.peak_rate}


@register_serializable
class ProximalSGD(optimizers.Optimizer):
    "A custom optimizer whose state is initialized as a copy of the weights."

    def build(self, variables):
        super().build(variables)
        self.initial_values = self.add_optimizer_variables(variables, "initial_value")
        for initial_value, variable in zip(self.initial_values, variables, strict=True):
            initial_value.assign(variable)

    def update_step(self, gradient, variable, learning_rate):
        initial_value = self.initial_values[self._get_variable_index(variable)]
        self.assign_sub(variable, learning_rate * gradient + 0.5 * (variable - initial_value))


OPTIMIZER_CASES = {
    "custom optimizer": {"build_optimizer": partial(ProximalSGD, 0.03), "resets_per_task": True},
    "use_ema": {
        "build_optimizer": partial(optimizers.SGD, 0.03, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2),
        "resets_per_task": True,
    },
    "amsgrad": {"build_optimizer": partial(optimizers.Adam, 0.01, beta_2=0.5, amsgrad=True), "resets_per_task": True},
    "custom schedule": {"build_optimizer": lambda: optimizers.Adam(LinearWarmup(0.02)), "resets_per_task": True},
    "loss scaling": {"build_optimizer": partial(optimizers.SGD, 0.03, loss_scale_factor=1024, clipnorm=0.5)},
    "excluded biases": {"build_optimizer": build_adamw_without_bias_decay},
    "excluded layers": {"build_optimizer": lambda: optimizers.Muon(0.01, exclude_layers=["hidden"])},
}


@pytest.mark.parametrize("name", mark_slow_except(OPTIMIZER_CASES, "use_ema"))
def test_optimizer_option_persists_through_training_and_saving(name, tmp_path):
    assert_matches_keras(tmp_path, **OPTIMIZER_CASES[name])


SCHEDULE_CLASSES = find_subclasses(schedules, schedules.LearningRateSchedule)
SCHEDULE_ARGUMENTS = {
    "initial_learning_rate": 0.05,
    "decay_steps": 3,
    "first_decay_steps": 2,
    "decay_rate": 0.3,
    "boundaries": [1],
    "values": [0.05, 0.01],
    "warmup_target": 0.08,
    "warmup_steps": 1,
}


@pytest.mark.parametrize("name", mark_slow_except(SCHEDULE_CLASSES, "CosineDecay"))
def test_schedule_resets_per_task(name, tmp_path):
    schedule_class = SCHEDULE_CLASSES[name]
    parameters = inspect.signature(schedule_class).parameters
    schedule = schedule_class(**{key: value for key, value in SCHEDULE_ARGUMENTS.items() if key in parameters})
    assert_matches_keras(tmp_path, build_optimizer=partial(optimizers.SGD, schedule), resets_per_task=True)


def test_resetting_optimizers_do_not_share_initial_state(tmp_path):
    for learning_rate, initial_accumulator in [(0.001, 0.1), (0.1, 0.1), (0.1, 5.0)]:
        build_optimizer = partial(optimizers.Adagrad, learning_rate, initial_accumulator)
        assert_matches_keras(tmp_path, build_optimizer=build_optimizer, resets_per_task=True)


@pytest.mark.parametrize("name", ["Adam", "Adafactor"])
def test_outer_optimizer_with_constraints_matches_keras(name):
    "With an inner learning rate of zero, FOMAML is ordinary training on the query points."
    optimizer_class = OPTIMIZER_CLASSES[name]
    model = build_sequential(layers.Dense(3, "tanh", kernel_constraint="unit_norm"), layers.Dense(1))
    x = np.float32([[1, 2]])
    y = np.float32([[3]])
    learner = FOMAML(
        model, inner_optimizer=optimizers.SGD(0.0), outer_optimizer=optimizer_class(0.05), outer_step=1, prior=False
    )
    kernel = model.layers[0].kernel
    kernel.assign(kernel.constraint(kernel))
    learner.fit([(x, y)], STEP_COUNT)
    model.compile(optimizer_class(0.05), "mse", run_eagerly=True)
    for _ in range(STEP_COUNT):
        model.train_on_batch(x, y)
    assert_all_close(learner.model.get_weights(), model.get_weights())


class IncompleteConfigSGD(optimizers.SGD):
    "An optimizer whose `get_config` omits the argument `multiplier`."

    def __init__(self, multiplier=1.0, **options):
        super().__init__(**options)
        self.multiplier = multiplier


class SignSGD(optimizers.SGD):
    "An optimizer that overrides `apply_gradients`, which a learner never calls."

    def apply_gradients(self, grads_and_vars):
        return super().apply_gradients([(tf.sign(gradient), variable) for gradient, variable in grads_and_vars])


class NoConfigSchedule(schedules.LearningRateSchedule):
    "A schedule without `get_config`."

    def __call__(self, step):
        return 0.01


def test_fit_rejects_unsupported_optimizers():
    for name, build_optimizer in UNSUPPORTED_OPTIMIZERS.items():
        assert_fit_rejects(name, inner_optimizer=build_optimizer())
        assert_fit_rejects(name, outer_optimizer=build_optimizer())
    model = build_mlp()
    optimizer = optimizers.AdamW()
    optimizer.exclude_from_weight_decay(var_list=model.weights[:1])
    assert_fit_rejects("var_list", model, inner_optimizer=optimizer)
    assert_fit_rejects("gradient_accumulation_steps", inner_optimizer=optimizers.SGD(gradient_accumulation_steps=2))
    assert_fit_rejects("learning_rate of inner_optimizer is a function", inner_optimizer=optimizers.SGD(lambda: 0.01))
    assert_fit_rejects("use_ema", outer_optimizer=optimizers.Adam(use_ema=True))
    assert_fit_rejects("SignSGD.apply_gradients", inner_optimizer=SignSGD())
    assert_fit_rejects("IncompleteConfigSGD loses its multiplier", inner_optimizer=IncompleteConfigSGD(2.0))
    assert_fit_rejects("NoConfigSchedule needs a get_config", inner_optimizer=optimizers.SGD(NoConfigSchedule()))
    assert_fit_rejects("plain SGD", inner_optimizer="adam", rule=lambda weights, task: task.descend(weights) - weights)
    with pytest.raises(ReptileError, match="plain SGD"):
        MAML(build_mlp(), inner_optimizer=optimizers.SGD(LinearWarmup(0.01))).fit(CONSTANT_TASKS, 1)


def test_load_accepts_optimizer_that_fit_rejects(tmp_path, monkeypatch):
    monkeypatch.setattr("reptile_nb.learner.pipeline.validate_optimizer", lambda optimizer, variables: optimizer)
    learner = Reptile(build_mlp(), inner_optimizer=SignSGD(), prior=False).fit(CONSTANT_TASKS, 1)
    learner.save(tmp_path / "model.reptile")
    loaded = load(tmp_path / "model.reptile", {"SignSGD": SignSGD})
    assert_all_close(loaded.model.get_weights(), learner.model.get_weights())


# Losses

UNSUPPORTED_LOSSES = ("CTC", "Circle")  # their model outputs are not predictions of the targets
LOSS_CLASSES = {
    name: loss_class
    for name, loss_class in find_subclasses(losses, losses.Loss).items()
    if name not in UNSUPPORTED_LOSSES
}
LOSS_FUNCTIONS = {
    name: function
    for name, function in vars(losses).items()
    if inspect.isfunction(function)
    and function.__code__.co_argcount > 1
    and name not in ("ctc", "circle", "deserialize")
}
SPARSE_LOSSES = [
    name for name in (*LOSS_CLASSES, *LOSS_FUNCTIONS) if "sparse" in name.lower() or "generalized" in name.lower()
]
SELF_REDUCING_LOSSES = ("Dice", "Tversky")  # either would disable padding for all the other heads of a model
MEAN_LOSSES = [name for name in LOSS_CLASSES if name not in (*SPARSE_LOSSES, *SELF_REDUCING_LOSSES)]
REDUCTIONS = ["sum_over_batch_size", "sum", "mean", "mean_with_sample_weight", "none", None]
MAX_HEAD_COUNT = 4  # compilation time grows faster than linearly with the number of heads


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [*batched(MEAN_LOSSES, MAX_HEAD_COUNT, strict=False), SELF_REDUCING_LOSSES], ids="-".join
)
def test_per_head_losses_match_keras(names, tmp_path):
    head_losses = [LOSS_CLASSES[name]() for name in names]

    def build_model():
        "Return a model with one softmax head per loss."
        inputs = keras.Input((2,))
        return keras.Model(inputs, [layers.Dense(3, "softmax")(inputs) for _ in head_losses])

    assert_matches_keras(
        tmp_path,
        build_model,
        sample_y=make_uniform_sampler(3 * len(head_losses)),
        loss=head_losses,
        build_optimizer=partial(optimizers.SGD, clipnorm=3),
    )


@pytest.mark.parametrize(
    "name", mark_slow_except([name for name in LOSS_CLASSES if name in SPARSE_LOSSES], "SparseCategoricalCrossentropy")
)
def test_sparse_loss_matches_keras(name, tmp_path):
    build_model = partial(build_mlp, 3, "softmax")
    assert_matches_keras(tmp_path, build_model, sample_y=make_integer_sampler(0, 3), loss=LOSS_CLASSES[name]())


def list_loss_variants(name):
    "Return an instance of the loss class `name` for every reduction, or the loss function `name` alone."
    if name in LOSS_CLASSES:
        return [LOSS_CLASSES[name](reduction=reduction) for reduction in REDUCTIONS]
    options = {"q": 0.5} if "generalized" in name else {}
    return [lambda y, prediction: LOSS_FUNCTIONS[name](y, prediction, **options)]


@pytest.mark.parametrize("name", [*LOSS_CLASSES, *LOSS_FUNCTIONS])
def test_every_loss_reduction_matches_keras(name):
    "The first three of five points are data, and the rest are padding."
    rng = np.random.default_rng(0)
    sample_y = make_integer_sampler(0, 3) if name in SPARSE_LOSSES else make_uniform_sampler(3)
    y = tf.constant(sample_y(rng, 5), tf.float32)
    output = tf.nn.softmax(np.float32(rng.normal(size=(5, 3))))
    learner_y = tf.reshape(y, (5, -1)) if name in LOSS_CLASSES else y  # a learner stores class indices as a column
    for loss in list_loss_variants(name):
        model = build_sequential(layers.Identity(), input_shape=(3,))
        model.compile(loss=loss)
        expected = np.sum(model.compute_loss(None, y[:3], output[:3]))
        [unpadded_head] = split_heads(loss, learner_y[:3], [output[:3]])
        assert_all_close(unpadded_head.compute_loss(), expected)
        [padded_head] = split_heads(loss, learner_y, [output])
        if padded_head.is_mean_over_points():
            assert_all_close(padded_head.compute_weighted_loss(tf.constant([1, 1, 1, 0, 0.0]) / 3), expected)


def build_two_head_model():
    "Return a model with heads of one and two outputs."
    inputs = keras.Input((2,))
    hidden = layers.Dense(4, "tanh")(inputs)
    return keras.Model(inputs, [layers.Dense(1)(hidden), layers.Dense(2)(hidden)])


@register_serializable
def compute_rmse(y, prediction):
    "Return a scalar loss, which leaves Keras nothing to reduce."
    return tf.sqrt(tf.reduce_mean((y - prediction) ** 2))


@register_serializable
def compute_centered_error(y, prediction):
    "Return a loss per point that depends on the other points in the batch."
    return tf.reduce_mean((y - prediction - tf.reduce_mean(y - prediction)) ** 2, -1)


LOSS_CASES = {
    "sum over two targets": {"build_model": partial(build_mlp, 2), "loss": losses.MeanSquaredError(reduction="sum")},
    "mixed reductions": {
        "build_model": build_two_head_model,
        "sample_y": make_normal_sampler(3),
        "loss": ["mae", losses.Huber(reduction="sum")],
    },
    "one loss, two heads": {"build_model": build_two_head_model, "sample_y": make_normal_sampler(3)},
    "ignored class": {
        "build_model": partial(build_mlp, 3, "softmax"),
        "sample_y": make_integer_sampler(-1, 3, 1),
        "loss": losses.SparseCategoricalCrossentropy(ignore_class=-1),
    },
    "custom reduction": {"loss": compute_rmse},
    "batch-dependent loss": {"loss": compute_centered_error},
}


@pytest.mark.parametrize("name", mark_slow_except(LOSS_CASES, "mixed reductions"))
def test_non_mean_loss_matches_keras(name, tmp_path):
    assert_matches_keras(tmp_path, **LOSS_CASES[name])


@pytest.mark.parametrize("name", UNSUPPORTED_LOSSES)
def test_fit_rejects_unsupported_loss(name):
    assert_fit_rejects(f"the {name} loss is not supported", build_mlp(3), loss=getattr(losses, name)())


# Layers


def build_preprocessing_model(layer, values):
    "Return a linear model whose first `layer` is a preprocessing layer adapted to `values`."
    layer.adapt(values)
    return build_sequential(layer, layers.Dense(1))


def build_nested_sharing_model():
    "Return a model that shares a layer with a nested model."
    shared_layer = layers.Dense(2, "tanh")
    inputs = keras.Input((2,))
    head = layers.Dense(1)
    nested_model = build_sequential(shared_layer, layers.Dense(2))
    return keras.Model(inputs, head(nested_model(shared_layer(inputs))))


def build_frozen_backbone_model():
    "Return a model whose frozen backbone has batch normalization with nondefault statistics."
    backbone = build_sequential(layers.Dense(3), layers.BatchNormalization())
    backbone.get_layer(index=1).moving_mean.assign([1, 2, 3])
    backbone.trainable = False
    return build_sequential(backbone, layers.Dense(2), layers.Dense(1))


def build_reused_layer_model():
    "Return a model that calls one layer twice, with Keras operations in between."
    shared_layer = layers.Dense(2, "tanh")
    inputs = keras.Input((2,))
    return keras.Model(inputs, shared_layer(2 * keras.ops.sin(shared_layer(inputs))))


def build_variable_regularizer_model():
    "Return a model with a regularizer that is set on a variable, and so is absent from the configuration."
    model = build_mlp()
    model.layers[-1].kernel.regularizer = keras.regularizers.L2(0.5)
    return model


def build_lora_model():
    "Return a model with a nonzero LoRA update in its first layer."
    model = build_mlp()
    model.layers[0].enable_lora(2)
    model.layers[0].lora_kernel_b.assign(np.ones((2, 4)))
    return model


@register_serializable
class ActivityPenalty(layers.Layer):
    "An identity layer that calls `add_loss`."

    def call(self, x):
        self.add_loss(0.1 * tf.reduce_sum(x**2))
        return x


@register_serializable
class BatchCentering(layers.Layer):
    "A layer that subtracts the batch mean in training."

    def call(self, x, training=False):
        return x - tf.reduce_mean(x, 0) if training else x


@register_serializable
class CallCounter(layers.Layer):
    "A layer with non-trainable state, and a trainable weight that has no gradient."

    def build(self, input_shape):
        self.call_count = self.add_weight((), "zeros", trainable=False)
        self.unused_weight = self.add_weight((2,), "ones")

    def call(self, x, training=False):
        if training:
            self.call_count.assign_add(1.0)
        return x * (1 + self.call_count / 10)


@register_serializable
class SubclassedModel(keras.Model):
    "A subclassed linear model with input normalization."

    def __init__(self, **options):
        super().__init__(**options)
        self.normalization = layers.Normalization()
        self.head = layers.Dense(1)

    def call(self, x):
        return self.head(self.normalization(x))


def build_subclassed_model():
    "Return a built `SubclassedModel` with adapted normalization."
    model = SubclassedModel()
    model.normalization.adapt(np.array([[1.0, 2], [5, 9]]))
    model(np.ones((1, 2)))
    return model


class ClipConstraint(keras.constraints.Constraint):
    "A custom constraint that, like many, has no `get_config`."

    def __init__(self, limit=10.0):
        self.limit = limit

    def __call__(self, weights):
        return tf.clip_by_value(weights, -self.limit, self.limit)


def sample_padded_ids(rng, count):
    "Return `count` sequences of one to three nonzero ids, padded with zeros to length three."
    ids = rng.integers(1, 4, (count, 3))
    lengths = rng.integers(1, 4, (count, 1))
    return np.where(np.arange(3) < lengths, ids, 0)


MODEL_CASES = {
    "normalization": {
        "build_model": lambda: build_preprocessing_model(layers.Normalization(), np.array([[990.0, 3], [1010, 5]])),
        "sample_x": lambda rng, count: rng.normal([1000, 4], [10, 1], (count, 2)),
    },
    "normalization in a subclass": {
        "build_model": build_subclassed_model,
        "sample_x": make_normal_sampler(2),
        "sample_y": make_normal_sampler(1),
    },
    "discretization": {
        "build_model": lambda: build_preprocessing_model(layers.Discretization(num_bins=3), np.arange(-2.0, 2, 0.1)),
    },
    "integer lookup": {
        "build_model": lambda: build_preprocessing_model(
            layers.IntegerLookup(output_mode="multi_hot"), np.array([5, 7, 7])
        ),
        "sample_x": make_integer_sampler(5, 9, 2),
    },
    "batch normalization": {
        "build_model": lambda: build_sequential(layers.Dense(3), layers.BatchNormalization(), layers.Dense(1)),
        "compare_predictions": False,
    },
    "shared with a nested model": {"build_model": build_nested_sharing_model, "save_error": "a nested model shares it"},
    "reused layer": {"build_model": build_reused_layer_model},
    "variable regularizer": {"build_model": build_variable_regularizer_model, "save_error": "not variables"},
    "frozen backbone": {"build_model": build_frozen_backbone_model},
    "lora": {"build_model": build_lora_model},
    "regularizer and constraint": {
        "build_model": lambda: build_sequential(
            layers.Dense(3, kernel_regularizer="l1", kernel_constraint="non_neg"), layers.Dense(1)
        ),
    },
    "custom constraint": {
        "build_model": lambda: build_sequential(layers.Dense(1, kernel_constraint=ClipConstraint(0.1))),
        "save_error": "ClipConstraint again",
    },
    "activity regularizer": {
        "build_model": lambda: build_sequential(layers.Dense(3, activity_regularizer="l2"), layers.Dense(1)),
    },
    "add_loss": {"build_model": lambda: build_sequential(layers.Dense(3), ActivityPenalty(), layers.Dense(1))},
    "batch-dependent layer": {
        "build_model": lambda: build_sequential(layers.Dense(3, "tanh"), BatchCentering(), layers.Dense(1)),
    },
    "custom state": {
        "build_model": lambda: build_sequential(CallCounter(), layers.Dense(1)),
        "build_optimizer": partial(optimizers.SGD, 0.03, weight_decay=1.0),
    },
    "masked sequence": {
        "build_model": lambda: build_sequential(
            layers.Embedding(4, 3, mask_zero=True), layers.Dense(2), input_shape=(3,)
        ),
        "sample_x": sample_padded_ids,
    },
    "recurrent": {
        "build_model": lambda: build_sequential(layers.Masking(), layers.SimpleRNN(2), input_shape=(3, 1)),
        "sample_x": make_integer_sampler(0, 3, 3, 1),
    },
    "convolution": {
        "build_model": lambda: build_sequential(
            layers.Conv2D(2, 3, activation="silu"), layers.MaxPool2D(), layers.Flatten(), input_shape=(6, 7, 1)
        ),
    },
    "max pooling with ties": {
        "build_model": lambda: build_sequential(
            layers.Conv1D(2, 1), layers.MaxPool1D(), layers.Flatten(), input_shape=(4, 2)
        ),
        "sample_x": make_integer_sampler(0, 2, 4, 2),
    },
    "float64 output": {
        "build_model": lambda: build_sequential(layers.Dense(1), layers.Activation("linear", dtype="float64")),
    },
}


@pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:.*does not support masking")
@pytest.mark.parametrize("name", mark_slow_except(MODEL_CASES, "batch normalization", "convolution", "frozen backbone"))
def test_model_matches_keras(name, tmp_path):
    assert_matches_keras(tmp_path, **MODEL_CASES[name])


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_matches_keras_within_rounding(policy):
    model = build_sequential(layers.Dense(4, dtype=policy), layers.Dense(1, dtype=policy))
    x = np.float32([[1, 0], [0, 1], [1, 1]])
    y = x[:, 0]
    learner = Reptile(model, inner_optimizer=build_sgd(), outer_step=0, prior=False).fit([(x, y)], 1)
    model.compile(build_sgd(), "mse", auto_scale_loss=False)
    model.fit(x, y, epochs=5, verbose=0)
    np.testing.assert_allclose(learner.adapt(x, y, steps=5).predict(x), np.float32(model(x))[:, 0], atol=0.03)


@register_serializable
class InferenceClipping(layers.Layer):
    "A layer that clips its input to `max_value` in inference only."

    def __init__(self, max_value, **options):
        super().__init__(**options)
        self.max_value = max_value

    def call(self, x, training=False):
        return x if training else tf.minimum(x, self.max_value)


def test_models_that_differ_only_in_inference_do_not_share_compiled_code():
    for max_value in (-50.0, -70.0):
        model = build_sequential(layers.Dense(1), InferenceClipping(max_value))
        learner = Reptile(model, prior=False).fit(CONSTANT_TASKS, 1)
        assert learner.adapt([[1, 1]], [1]).predict([[1, 1]]) == max_value


def test_recurrent_models_share_cache_key_if_cells_match():
    def get_cache_key(activation):
        "Return the cache key of a new recurrent model with this `activation`."
        model = build_sequential(layers.SimpleRNN(1, activation), input_shape=(3, 2))
        return Network(model, losses.huber, (3, 2), (1,), seed=0).traits.cache_key

    assert get_cache_key("tanh") == get_cache_key("tanh") != get_cache_key("relu")


class UntrackedStateLayer(layers.Layer):
    "A layer that reads an attribute which is in neither its weights nor its configuration."

    def call(self, x):
        return x * getattr(self, "factor", 1.0)


class CustomStepModel(keras.Sequential):
    "A model that overrides `train_step`, which a learner never calls."

    def train_step(self, data):
        return {}


def test_fit_rejects_unsupported_models():
    stateful_model = keras.Sequential([keras.Input((3, 1), batch_size=4), layers.LSTM(1, stateful=True)])
    assert_fit_rejects("stateful=True", stateful_model)
    assert_fit_rejects("head has float64 weights", build_sequential(layers.Dense(1, dtype="float64", name="head")))
    assert_fit_rejects("SpectralNormalization", build_sequential(layers.SpectralNormalization(layers.Dense(1))))
    assert_fit_rejects("CustomStepModel.train_step", CustomStepModel([keras.Input((2,)), layers.Dense(1)]))

    shared_layer = layers.Dense(1)
    model = build_sequential(layers.TimeDistributed(shared_layer), layers.Flatten(), shared_layer, input_shape=(1, 1))
    assert_fit_rejects("shares a layer", model)

    model = build_sequential(UntrackedStateLayer(), layers.Dense(1))
    model.layers[0].factor = 2.0
    assert_fit_rejects("a copy of the model gives different outputs", model)


def test_out_of_range_embedding_id_is_rejected():
    model = build_sequential(layers.Embedding(4, 1), layers.Flatten(), input_shape=(1,))
    ids = np.array([0, 1, 3])
    with pytest.raises(ReptileError, match=r"4 is not in \[0, 4\)"):
        Reptile(model).fit([(ids, ids)] * 99 + [(ids + 1, ids)])
    with pytest.raises(ReptileError, match="fails on the tasks' inputs"):
        Reptile(model).fit([(ids + 9, ids)])
    learner = Reptile(model, prior=False).fit([(ids, ids)], 1)
    with pytest.raises(ReptileError, match="9 is not in"):
        learner.adapt([9], [1])
    with pytest.raises(ReptileError, match="9 is not in"):
        learner.adapt(ids, ids).predict([9])


@pytest.mark.parametrize(
    "reduction", mark_slow_except(["sum_over_batch_size", "sum", "mean_with_sample_weight"], "sum_over_batch_size")
)
def test_sample_weights_match_keras(reduction):
    "The task is shorter than a minibatch: its padding is masked for the means, and sliced off for the sum."
    keras.utils.set_random_seed(0)
    model = build_mlp(2)
    x, y = np.random.default_rng(0).normal(size=(2, 5, 2))
    weight = np.array([0.1, 0.4, 1, 1.5, 2])  # the mean is 1
    loss = losses.Huber(reduction=reduction)
    settings = {"inner_steps": STEP_COUNT, "batch_size": BATCH_SIZE, "meta_batch": 1, "outer_step": 1, "prior": False}
    learner = Reptile(model, loss=loss, inner_optimizer=build_sgd(), **settings).fit([(x, y, 100 * weight)], 1)

    model.compile(build_sgd(), loss, run_eagerly=True)
    for _ in range(STEP_COUNT):
        model.train_on_batch(x, y, sample_weight=weight)
    assert_all_close(learner.model.get_weights(), model.get_weights())


def test_sample_weights_need_loss_of_each_point():
    [head] = split_heads(lambda y, output: tf.reduce_mean(y - output), tf.ones((3, 1)), [tf.ones((3, 1))])
    with pytest.raises(ReptileError, match="sample weights need a loss with a value for each point"):
        head.compute_loss(tf.ones(3))

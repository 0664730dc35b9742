"Pretrained encoders: the errors with tiny local presets, and the features of real ones."

import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, is_one_line

from reptile_nb import ReptileError
from reptile_nb.backend import keras
from reptile_nb.preprocessing import pretrained
from reptile_nb.preprocessing.pretrained import TEXT_PRESET, PretrainedEncoder, import_keras_hub, load_preset

RESNET_PRESET = "hf://timm/resnet18.a1_in1k"
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "green", "blue"]


@pytest.fixture(scope="module")
def tiny_embedder():
    models = import_keras_hub().models
    backbone = models.BertBackbone(len(VOCABULARY), num_layers=1, num_heads=1, hidden_dim=4, intermediate_dim=4)
    preprocessor = models.BertTextEmbedderPreprocessor(models.BertTokenizer(VOCABULARY), sequence_length=64)
    return models.BertTextEmbedder(backbone, preprocessor)


@pytest.fixture(scope="module")
def text_encoder(tiny_embedder, tmp_path_factory):
    directory = str(tmp_path_factory.mktemp("text_preset"))
    tiny_embedder.save_to_preset(directory)
    return PretrainedEncoder(directory)


@pytest.fixture(scope="module")
def image_encoder(tmp_path_factory):
    directory = str(tmp_path_factory.mktemp("image_preset"))
    keras_hub = import_keras_hub()
    keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block").save_to_preset(directory)
    keras_hub.layers.ResNetImageConverter(image_size=(16, 16), scale=1 / 255).save_to_preset(directory)
    return PretrainedEncoder(directory)


def assert_one_line_error(encoder, x, pattern):
    with pytest.raises(ReptileError, match=pattern) as caught:
        encoder.compute_features(x)
    assert is_one_line(caught.value)


def test_creating_and_pickling_an_encoder_does_not_import_tensorflow():
    script = """
import pickle, sys
from reptile_nb.preprocessing.pretrained import TEXT_PRESET, PretrainedEncoder
pickle.loads(pickle.dumps(PretrainedEncoder(TEXT_PRESET)))
assert not {"tensorflow", "keras", "keras_hub"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_batched_features_equal_those_of_fully_padded_texts(tiny_embedder, text_encoder, monkeypatch):
    monkeypatch.setattr(pretrained, "TOKENIZER_CHUNK_SIZE", 25)
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(VOCABULARY[5:], length)) for length in rng.integers(0, 80, 40)]
    texts += ["", *texts[:3]]
    features = text_encoder.compute_features(pd.Series(texts, index=range(100, 144)))
    assert features.dtype == np.float32 and text_encoder.image_size is None
    np.testing.assert_allclose(features, tiny_embedder(tiny_embedder.preprocessor(texts)), atol=1e-5)


def test_repeated_text_is_encoded_once_by_the_cached_model(text_encoder, monkeypatch):
    model = load_preset(text_encoder.preset)
    graph = model.graph
    batch_shapes = []
    monkeypatch.setattr(model, "graph", lambda inputs: batch_shapes.append(inputs["token_ids"].shape) or graph(inputs))
    pickle.loads(pickle.dumps(text_encoder)).compute_features(["red", "red blue"] * 50)
    assert batch_shapes == [(2, 4)]


def test_no_input_gives_no_rows(text_encoder, image_encoder):
    assert text_encoder.compute_features([]).shape == (0, 4)
    assert image_encoder.compute_features([]).shape == (0, 64)
    assert image_encoder.compute_features(np.zeros((0, 8, 8, 1))).shape == (0, 64)


def test_grayscale_image_has_the_features_of_its_rgb_copy(image_encoder):
    images = np.random.default_rng(0).random((11, 9, 40, 1))
    features = image_encoder.compute_features(images)
    assert features.shape == (11, 64) and features.dtype == np.float32 and image_encoder.image_size == 16
    np.testing.assert_allclose(features[::-1], image_encoder.compute_features(images.repeat(3, -1)[::-1]), atol=1e-5)


@pytest.mark.parametrize(
    ("x", "pattern"),
    [
        (["red", None], r"x\[1\] is None"),
        (pd.Series(["red", "blue", np.nan]), r"x\[2\] is nan"),
        ("red", "list of strings.*not one str"),
        (np.zeros((2, 8, 8, 3)), "for images use"),
        ([np.zeros((8, 8, 3))], "for images use"),
    ],
)
def test_text_preset_rejects_invalid_input(text_encoder, x, pattern):
    assert_one_line_error(text_encoder, x, pattern)


@pytest.mark.parametrize(
    ("x", "pattern"),
    [
        (["red"], "for texts use"),
        (pd.Series(["red"]), "for texts use"),
        (np.zeros((2, 8, 8, 4)), r"shape \(2, 8, 8, 4\)"),
        (np.full((2, 8, 8, 3), 255, np.uint8), "divide 8-bit pixels by 255"),
        (np.full((2, 8, 8, 3), np.nan), "NaN in image 0"),
        ([np.zeros((8, 8, 3)), np.zeros((9, 8, 3))], "differ in shape"),
    ],
)
def test_image_preset_rejects_invalid_input(image_encoder, x, pattern):
    assert_one_line_error(image_encoder, x, pattern)


def test_missing_extra_error_has_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    assert_one_line_error(PretrainedEncoder("uncached"), ["red"], r'pip install "\.\[encoders\]"')


def test_unknown_or_unreachable_preset_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_one_line_error(PretrainedEncoder("minilm"), ["red"], 'unknown preset "minilm"')
    assert_one_line_error(PretrainedEncoder(tmp_path.as_uri()), ["red"], "unknown preset")
    assert_one_line_error(PretrainedEncoder(str(tmp_path)), ["red"], "has no config.json")
    assert_one_line_error(PretrainedEncoder("hf://owner/model"), ["red"], "hf://owner/model.*network connection")


@pytest.mark.parametrize("is_unsafe_mode_enabled", [False, True])
def test_preset_with_serialized_code_is_rejected(tiny_embedder, tmp_path, is_unsafe_mode_enabled):
    from keras.src.saving.serialization_lib import SafeModeScope

    tiny_embedder.save_to_preset(str(tmp_path))
    config = json.loads((tmp_path / "task.json").read_text())
    config["config"]["preprocessor"] = keras.saving.serialize_keras_object(keras.layers.Lambda(lambda x: x))
    (tmp_path / "task.json").write_text(json.dumps(config))
    with SafeModeScope(None):  # restores the global setting on exit
        if is_unsafe_mode_enabled:
            keras.config.enable_unsafe_deserialization()
        assert_one_line_error(PretrainedEncoder(str(tmp_path)), ["red"], "Lambda.*arbitrary code")


@pytest.mark.slow
def test_minilm_matches_sentence_transformers(capfd):
    texts = ["My card has not arrived", "", "word " * 200_000, "\ud800 \x00 日本語 🙂", "Café", "cafe"]
    features = PretrainedEncoder(TEXT_PRESET).compute_features(texts)
    assert features.shape == (6, 384)
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, atol=1e-5)
    expected = [-0.0174, 0.0251, -0.0033, 0.0105]  # from sentence-transformers 6.4
    np.testing.assert_allclose(features[0, :4], expected, atol=1e-3)
    np.testing.assert_allclose(features[4], features[5], atol=1e-5)
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_resnet18_matches_timm(capfd):
    rows, columns = np.mgrid[:224, :224]
    image = np.stack([rows / 223, columns / 223, (rows // 16 + columns // 16) % 2], axis=-1)
    encoder = PretrainedEncoder(RESNET_PRESET)
    features = encoder.compute_features([image])
    assert features.shape == (1, 512) and encoder.image_size == 224
    expected_sums = [10.098, 8.814, 5.248, 5.461]  # from timm 1.1
    np.testing.assert_allclose(features.reshape(4, 128).sum(axis=1), expected_sums, rtol=1e-3)
    assert capfd.readouterr() == ("", "")

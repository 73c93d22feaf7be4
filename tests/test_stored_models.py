"""Models in format 1, trained on simulated data, must load and predict as they did. Never write these files again."""

import json
import lzma
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from braintl.decoder import TransferDecoder

STORED = Path(__file__).with_name("stored") / "model-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
# The migration of `auto` replaces its temperature rule, so probabilities move slightly. No predicted class changes.
MIGRATED_TOLERANCES = {"auto": 0.05, "own-pipeline": 0.01, "from-files": 0.01}
FROM_FILES = ["from-files", "structured-mlp", "cnn"]


def assert_stored_predictions(probabilities, name, tolerance):
    assert_allclose(probabilities, EXPECTED[name], atol=MIGRATED_TOLERANCES.get(name, tolerance))
    assert_array_equal(np.asarray(probabilities).argmax(axis=1), np.argmax(EXPECTED[name], axis=1))


# The own-* classifiers were stored by scikit-learn 1.9.
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", [name for name in EXPECTED if name not in FROM_FILES])
def test_stored_decoder_reproduces_predictions(name):
    target = pd.read_csv(STORED / "target.tsv", sep="\t")
    X = target.filter(like="region")
    decoder = TransferDecoder.load(STORED / f"{name}.model")
    assert_stored_predictions(decoder.predict_proba(X, target.drop(columns=X.columns))[:4], name, 1e-5)


@pytest.mark.parametrize("name", FROM_FILES)
def test_stored_model_with_atlas_reproduces_predictions(name, braintl, tmp_path):
    model = STORED / f"{name}.model"
    if name == "cnn":  # 8 MB uncompressed
        model = tmp_path / "model"
        model.write_bytes(lzma.decompress((STORED / "cnn.model.xz").read_bytes()))
    braintl("predict", "--model", model, "--target", STORED / "maps.tsv", "--out", tmp_path / "out")
    assert_stored_predictions(pd.read_csv(tmp_path / "out/predictions.tsv", sep="\t").filter(like="p_"), name, 1e-4)

"""One registry entry makes a method and its parameter available to the estimator and the command line."""

import json
import subprocess
import sys

import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

from braintl import TransferDecoder
from braintl.datasets.simulation import SimulationDesign, simulate_samples
from braintl.errors import InputError
from braintl.method_registry import METHODS

# Source code, because the command line reads the registry when it is imported, in another process.
TOY_ENTRY = """
from braintl.align.hpca import GroupPCA
from braintl.method_registry import METHODS, MethodSpecification, ParameterSpecification

METHODS["toy"] = MethodSpecification(
    lambda X, y, groups, half_rank: GroupPCA(2 * half_rank).fit(X, groups),
    (ParameterSpecification("half_rank", 2, "Half the rank.", (1, 5)),),
)
"""
SAMPLES = simulate_samples(SimulationDesign(subjects=3, trials=16, regions=16))


@pytest.fixture
def toy_method():
    exec(TOY_ENTRY, {})
    yield
    del METHODS["toy"]


def test_estimator_fits_validates_and_stores_toy_method(toy_method, tmp_path):
    data = SAMPLES.X, SAMPLES.table.label, SAMPLES.domains
    assert TransferDecoder("toy").settings_in_use() == {"method": "toy", "classifier": None, "half_rank": 2}
    with pytest.raises(InputError, match="half_rank is 6, but must be an integer from 1 to 5"):
        TransferDecoder("toy").set_params(half_rank=6).fit(*data)
    clone(TransferDecoder("toy", classifier="lda", half_rank=3)).fit(*data).save(tmp_path / "model")
    loaded, reference = TransferDecoder.load(tmp_path / "model"), TransferDecoder("hpca", 6, "lda").fit(*data)
    assert loaded.half_rank == 3
    assert_array_equal(loaded.predict(SAMPLES.X, SAMPLES.domains), reference.predict(SAMPLES.X, SAMPLES.domains))


def test_command_line_runs_toy_method(toy_method, tmp_path):
    table = pd.concat([SAMPLES.table[["dataset", "subject", "session", "label"]], SAMPLES.X], axis=1).dropna()
    for name in ("study-a", "study-b"):
        table[table.dataset == name].to_csv(tmp_path / f"{name}.tsv", sep="\t", index=False)
    arguments = "transfer --source study-a.tsv --target study-b.tsv --out out --method toy --half-rank 3 -q"
    arguments += " --permutations 20 --noise-draws 3 --jobs 1"
    script = f"{TOY_ENTRY}\nfrom braintl.cli.main import main\nmain()"
    subprocess.run([sys.executable, "-c", script, *arguments.split()], cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "out/metrics.json").read_text())["method"] == "toy"
    assert TransferDecoder.load(tmp_path / "out/model").aligner_.k == 6

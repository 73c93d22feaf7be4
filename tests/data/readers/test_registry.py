"""Adding a layout to the reader registry."""

import numpy as np
import pandas as pd
import pytest
from studies import REGIONS, make_signals

from braintl.data.load import load
from braintl.data.readers.registry import READERS, Reader
from braintl.data.scans import StudyManifest, compute_origin_key
from braintl.errors import InputError


def read_archive(selection, atlas, preprocessing):
    with np.load(selection.path) as archive:
        rows = pd.DataFrame({"subject": archive["subject"], "session": "1", "label": archive["label"]})
        features = pd.DataFrame(archive["X"], columns=REGIONS)
    return StudyManifest(selection.path.stem, compute_origin_key(selection.path), rows=rows, features=features)


def test_one_entry_adds_a_layout(tmp_path, monkeypatch, braintl):
    path, features = tmp_path / "toy.npz", make_signals(0, 4)
    np.savez(path, X=features, subject=["a", "a", "b", "b"], label=["go", "stop"] * 2)
    with pytest.raises(InputError):
        load(path)

    monkeypatch.setitem(READERS, "toy", Reader(lambda selection: selection.path.suffix == ".npz", read_archive))
    samples = load(path)
    assert samples.X.equals(features)
    assert samples.table[["dataset", "person", "label"]].nunique().tolist() == [1, 2, 2]
    braintl("extract", path, "--out", tmp_path / "extracted")
    assert load(tmp_path / "extracted").X.equals(features)

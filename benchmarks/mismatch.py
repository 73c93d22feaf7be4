"""Score `auto` and two peers on real targets that do not mirror their sources.

    BRAINTL_DATA=DIRECTORY python benchmarks/mismatch.py

The problems are the scoreboard's tasks, and halves of eleven studies that played no part in choosing hyperparameters.
Writes results/mismatch.json.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from braintl.data.hierarchy import LEVELS
from braintl.decoder import TransferDecoder

HELD_OUT_STUDIES = "cauvet2009muslang devauchelle2009sentence ds002 ds003 ds005 ds051"
HELD_OUT_STUDIES += " ds101 ds107 ds109 ds110 henson2010faces"
MAX_CLASSES = 6
type Side = tuple[np.ndarray, np.ndarray, pd.DataFrame]  # samples, labels, domains


def select_rows(side: Side, mask: np.ndarray) -> Side:
    return side[0][mask], side[1][mask], side[2][mask]


def load_problems(directory: Path) -> Iterator[tuple[str, str, Side, Side]]:
    "Yield the group, name, source and target of each problem."
    for path in sorted(directory.glob("tasks/*.npz")):
        data = np.load(path)
        task = data["X"].astype(float), data["label"], pd.DataFrame({level: data[level] for level in LEVELS})
        for name in np.unique(data["dataset"][data["in_target"][0]]) if "skewed" not in path.stem else []:
            is_target = data["dataset"] == name
            yield "development", path.stem, select_rows(task, ~is_target), select_rows(task, is_target)
    for name in HELD_OUT_STUDIES.split():
        data, rng = np.load(directory / f"studies/{name}.npz"), np.random.default_rng(0)
        study = data["X"].astype(float), data["label"], pd.DataFrame({"subject": data["subject"]})
        conditions = [label for label in np.unique(data["label"]) if label.endswith("_vs_baseline")]
        is_used = np.isin(data["label"], rng.permutation(conditions)[:MAX_CLASSES])
        is_even = np.unique(data["subject"], return_inverse=True)[1] % 2 == 0
        for is_target in (is_even, ~is_even):
            yield "held-out", name, select_rows(study, is_used & ~is_target), select_rows(study, is_used & is_target)


def generate_targets(target: Side, rng: np.random.Generator) -> Iterator[tuple[str, list[Side]]]:
    "Yield each condition with its targets, which are predicted separately and scored together."
    X, y, domains = target
    classes, subjects = rng.permutation(np.unique(y)), domains["subject"].to_numpy()
    yield "all classes", [target]
    yield "one class", [select_rows(target, y == label) for label in classes]
    if len(classes) > 2:
        yield "half of the classes", [select_rows(target, np.isin(y, half)) for half in np.array_split(classes, 2)]
    yield "one class dominates", [select_rows(target, (y == classes[0]) | (rng.random(len(y)) < 0.3))]
    yield "one subject", [select_rows(target, subjects == subject) for subject in np.unique(subjects)[:6]]
    yield "one sample", [select_rows(target, np.arange(len(y)) == row) for row in rng.permutation(len(y))[:24]]
    yield "one subject × 300", [(np.where(subjects[:, None] == subjects[0], 300 * X, X), y, domains)]
    yield "noise", [(X.mean(axis=0) + X.std(axis=0) * rng.normal(size=X.shape), y, domains)]


def standardise_sessions(X: np.ndarray, domains: pd.DataFrame) -> np.ndarray:
    Z = X.copy()
    for rows in domains.groupby(list(domains)).indices.values():
        Z[rows] = StandardScaler().fit_transform(X[rows])
    return Z


def score_problem(source: Side, target: Side) -> Iterator[dict]:
    "Yield the balanced accuracy and confidence of each method in each condition."
    (X, y, domains), decoder = source, TransferDecoder().fit(*source)
    scaler = StandardScaler().fit(X)
    raw, by_session = (
        LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto").fit(Z, y)
        for Z in (scaler.transform(X), standardise_sessions(X, domains))
    )
    methods = {
        "auto": decoder.predict_proba,
        "LDA": lambda X, domains: raw.predict_proba(scaler.transform(X)),
        "session z + LDA": lambda X, domains: by_session.predict_proba(standardise_sessions(X, domains)),
    }
    for condition, targets in generate_targets(target, np.random.default_rng(0)):
        expected = np.concatenate([labels for _, labels, _ in targets])
        for method, predict_proba in methods.items():
            P = np.vstack([predict_proba(X, domains) for X, _, domains in targets])
            rows = pd.DataFrame(
                {"accuracy": decoder.classes_[P.argmax(axis=1)] == expected, "confidence": P.max(axis=1)}
            )
            yield {"condition": condition, "method": method, **rows.groupby(expected).mean().mean()}


def score_novelty(source: Side, target: Side) -> float:
    "Return the area under the ROC curve of the novelty score, when the sources lack half of the classes."
    classes = np.random.default_rng(0).permutation(np.unique(source[1]))
    if len(classes) < 3:
        return np.nan
    known_classes = classes[: max(2, len(classes) // 2)]
    decoder = TransferDecoder().fit(*select_rows(source, np.isin(source[1], known_classes)))
    return roc_auc_score(~np.isin(target[1], known_classes), decoder.infer(target[0], target[2]).novelty)


def main() -> None:
    scores, novelty = [], []
    with threadpool_limits(1):
        for group, name, source, target in load_problems(Path(os.environ["BRAINTL_DATA"])):
            scores += [{"group": group, "problem": name, **row} for row in score_problem(source, target)]
            novelty.append({"group": group, "problem": name, "auc": score_novelty(source, target)})
    table = pd.DataFrame(scores).groupby(["group", "condition", "method", "problem"], sort=False).mean()
    table["overconfidence"] = (table["confidence"] - table["accuracy"]).clip(lower=0)
    tables = {
        "scores": table.groupby(["group", "condition", "method"], sort=False).mean(),
        "novelty": pd.DataFrame(novelty).dropna().groupby(["group", "problem"]).mean(),
    }
    print(tables["scores"].unstack().round(3).to_string(), tables["novelty"].round(2), sep="\n")
    results = {name: rows.round(4).reset_index().to_dict("records") for name, rows in tables.items()}
    Path(__file__).with_name("results").joinpath("mismatch.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()

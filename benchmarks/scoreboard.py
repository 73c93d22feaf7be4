"""Score and time braintl's methods beside their peers on the ten real transfer tasks.

    BRAINTL_DATA=DIRECTORY python benchmarks/scoreboard.py [METHOD ...]

Each dataset of a task is in turn the unlabelled target. Writes results/scoreboard.json.
"""

import json
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits
lazy from skada import CORALAdapter, make_da_pipeline

from braintl.data.hierarchy import LEVELS
from braintl.decoder import TransferDecoder
from braintl.evaluation.metrics import compute_score


class Case(NamedTuple):
    "The inputs of a method: labelled sources and an unlabelled target."

    X: np.ndarray
    y: np.ndarray
    domains: pd.DataFrame
    X_target: np.ndarray
    target_domains: pd.DataFrame


def load_cases(task_path: Path) -> Iterator[tuple[Case, np.ndarray]]:
    "Yield (case, target labels) for each split of the task in `task_path` into sources and a target."
    with np.load(task_path) as data:
        X, y, target_masks = data["X"].astype(float), data["label"], data["in_target"]
        domains = pd.DataFrame({level: data[level] for level in LEVELS})
    for is_retained in target_masks:
        for name in sorted(set(domains["dataset"][is_retained])):
            is_target = (domains["dataset"] == name).to_numpy()
            yield (
                Case(
                    X[~is_target],
                    y[~is_target],
                    domains[~is_target],
                    X[is_target & is_retained],
                    domains[is_target & is_retained],
                ),
                y[is_target & is_retained],
            )


def compute_task_scores(method: Callable[[Case], np.ndarray], directory: Path) -> dict[str, float]:
    "Return the balanced accuracy of `method` on each task in `directory`, averaged over the task's targets."
    return {
        task_path.stem: float(
            np.mean(
                [
                    compute_score(y, method(case), case.target_domains).balanced_accuracy
                    for case, y in load_cases(task_path)
                ]
            )
        )
        for task_path in sorted(directory.glob("*.npz"))
    }


def predict_with_decoder(decoder: TransferDecoder, case: Case) -> np.ndarray:
    return decoder.fit(case.X, case.y, case.domains).predict(case.X_target, case.target_domains)


def predict_with_sklearn(levels: list[str], classifier: BaseEstimator, case: Case) -> np.ndarray:
    "Predict after z-scoring within `levels`, or with the sources' statistics if `levels` is empty."
    if not levels:
        return make_pipeline(StandardScaler(), classifier).fit(case.X, case.y).predict(case.X_target)
    source, target = case.X.copy(), case.X_target.copy()
    for Z, domains in [(source, case.domains), (target, case.target_domains)]:
        for rows in domains.groupby(levels).indices.values():
            Z[rows] = StandardScaler().fit_transform(Z[rows])
    return classifier.fit(source, case.y).predict(target)


def predict_with_coral(case: Case) -> np.ndarray:
    class_names, codes = np.unique(case.y, return_inverse=True)
    source, target = map(StandardScaler().fit(case.X).transform, (case.X, case.X_target))
    target_markers = np.full(len(target), -1)  # SKADA's code for a missing label and for the target domain
    pipeline = make_da_pipeline(CORALAdapter(), LogisticRegression(max_iter=500))
    pipeline.fit(
        np.vstack([source, target]),
        np.r_[codes, target_markers],
        sample_domain=np.r_[np.ones_like(codes), target_markers],
    )
    return class_names[pipeline.predict(target, sample_domain=target_markers)]


LDA = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
PEERS = {
    "SVM": partial(predict_with_sklearn, [], SVC()),
    "logistic": partial(predict_with_sklearn, [], LogisticRegression(max_iter=500)),
    "dataset z + LDA": partial(predict_with_sklearn, LEVELS[:1], LDA),
    "session z + SVM": partial(predict_with_sklearn, LEVELS, SVC()),
    "session z + LDA": partial(predict_with_sklearn, LEVELS, LDA),
    "SKADA CORAL": predict_with_coral,
}


def main() -> None:
    method_names = sys.argv[1:] or ["auto", "raw", "pca", "standardised", "sstl-v", "hpca", "shpca"]
    methods = {name: partial(predict_with_decoder, TransferDecoder(name)) for name in method_names} | PEERS
    if not sys.argv[1:]:
        methods = {"shpca, rbf": partial(predict_with_decoder, TransferDecoder("shpca", kernel="rbf"))} | methods
    table = {}
    for name, method in methods.items():
        with threadpool_limits(1):  # a second thread slows the peers down on matrices this small
            start = time.perf_counter()
            task_scores = compute_task_scores(method, Path(os.environ["BRAINTL_DATA"], "tasks"))
        table[name] = task_scores | {
            "mean": float(np.mean([*task_scores.values()])),
            "seconds": time.perf_counter() - start,
        }
    print(pd.DataFrame(table).T.round(3).to_string())
    results = {"machine": f"{platform.machine()}, one thread", "peers": list(PEERS), "scores": table}
    Path(__file__).with_name("results").joinpath("scoreboard.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()

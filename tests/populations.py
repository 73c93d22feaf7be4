"""Simulated studies with planted class means, as arrays."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from braintl.align.bayes.model import HierarchicalBayes
from braintl.data.hierarchy import Groups


@dataclass(frozen=True)
class Study:
    X: np.ndarray
    y: np.ndarray
    domains: pd.DataFrame

    @property
    def groups(self):
        return Groups.from_domains(self.domains)

    def __getitem__(self, rows):
        return Study(self.X[rows], self.y[rows], self.domains.iloc[np.arange(len(self.y))[rows]])


def draw_mixed_labels(n, *odds):
    odds = np.array(odds or (1, 1, 1))
    return lambda rng, subject, session: rng.choice(len(odds), n, p=odds / odds.sum())


def draw_patient_labels(n, every=2):
    return lambda rng, subject, session: np.full(n, int(subject % every == 0))


def label_by_session(rng, subject, session):
    return np.full(10, session % 3)


class Population:
    """Studies that share class means and noise networks. Sites, subjects and sessions shift them."""

    def __init__(self, distance=3.0, regions=60, offsets=1.0, site=1.0, seed=0):
        self.rng, self.offsets, self.site = np.random.default_rng(seed), offsets, site
        self.means = self.rng.normal(size=(8, regions)) * distance / np.sqrt(2 * regions)
        self.networks = 0.5 * self.rng.normal(size=(4, regions))

    def simulate(self, subjects=12, sessions=2, labels=draw_mixed_labels(20), dataset_noise=0.0):
        normal, R = self.rng.normal, self.means.shape[1]
        site, networks = self.site * normal(size=R), np.r_[self.networks, dataset_noise * normal(size=(2, R))]
        means, X, y, domain_rows = normal(self.means, 0.3 * self.means.std()), [], [], []
        for subject in range(subjects):
            subject_means, level = normal(means, 0.3 * self.means.std()), normal(site, self.offsets)
            for session in range(sessions):
                classes = labels(self.rng, subject, session)
                noise = normal(size=(len(classes), R)) + normal(size=(len(classes), 6)) @ networks
                X.append(subject_means[classes] + normal(level, 0.7 * self.offsets) + noise)
                y.extend(classes)
                domain_rows += [(0, subject, session)] * len(classes)
        return Study(np.vstack(X), np.array(y), pd.DataFrame(domain_rows, columns=["dataset", "subject", "session"]))


def concatenate_studies(*studies):
    domains = pd.concat([study.domains.assign(dataset=code) for code, study in enumerate(studies)])
    return Study(np.vstack([s.X for s in studies]), np.concatenate([s.y for s in studies]), domains)


def fit_model(source):
    return HierarchicalBayes.fit(source.X, source.y, source.groups)


def predict_target(source, target):
    return fit_model(source).predict_proba(target.X, target.groups)


def compute_balanced_accuracy(y, P):
    return np.mean([np.mean(P[y == k].argmax(axis=1) == k) for k in np.unique(y) if 0 <= k < P.shape[1]])


def compute_accuracy(source, target):
    return compute_balanced_accuracy(target.y, predict_target(source, target))

"""The public functions that functions.py times, and their simulated inputs."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from isal import igzip
from scipy.spatial import KDTree

from braintl.atlas.extract import region_signals
from braintl.atlas.labels import load_atlas
from braintl.audit.permutation import run_permutation_test
from braintl.audit.verdict import run_audit
from braintl.comparison.grid import ComparisonGrid
from braintl.data.classes import select_classes
from braintl.data.confounds import MOTION_COLUMNS
from braintl.data.load import find_study, load
from braintl.data.study import Samples, combine
from braintl.datasets.downloads import fetch_stop_signal
from braintl.datasets.hcp_tasks import HcpDesign, write_hcp
from braintl.datasets.simulation import CLASSES, SimulationDesign, simulate_samples
from braintl.decoder import TransferDecoder, TransferRegressor
from braintl.evaluation import metrics
from braintl.evaluation.patterns import compute_decoder_patterns
from braintl.evaluation.protocols import Protocol
from braintl.method_registry import METHODS
from braintl.networks.clips import plan_clips, read_clips
from braintl.networks.network import Network
from braintl.networks.saliency import SALIENCY_METHODS, compute_saliency
from braintl.networks.settings import TrainingOptions
from braintl.reporting import plots
from braintl.reporting.html import Section, render_report
from braintl.utilities.parallel import ExecutionOptions
from braintl.workflows import compare, demo, export_weights, extract, predict, simulate, train, transfer
from braintl.workflows.inputs import collect_labels

REGION_COUNT = 100


def save_table(table: pd.DataFrame, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, sep="\t", index=False, na_rep="n/a")
    return path


class Inputs:
    "The arguments for one study size, created on first use, and the `results` of the calls so far."

    def __init__(self, directory: Path, subject_count: int, measure: Callable[..., tuple[Any, Any]]) -> None:
        self.directory, self.subject_count, self.results = directory, subject_count, dict[str, Any]()
        self.measure = measure
        self.design, self.rng = (
            SimulationDesign(2, subject_count, trials=16, regions=REGION_COUNT),
            np.random.default_rng(0),
        )

    def __getitem__(self, label: str) -> Any:
        "Return the result of the call `label`, running it if necessary."
        if label not in self.results:
            self.results[label] = self.measure(CALLS[label], self)[1]
        return self.results[label]

    @cached_property
    def studies(self) -> Path:
        self["simulate"]
        return self.directory / "simulated"

    @cached_property
    def bids(self) -> tuple[Path, Path]:
        return self.studies / "study-a", self.studies / "atlas.nii.gz"

    @cached_property
    def tables(self) -> Path:
        self["extract"]
        return self.directory / "extracted"

    @cached_property
    def fmriprep(self) -> Path:
        "An fMRIPrep directory with brain masks and 200 columns of confounds."
        (raw, atlas), directory = self.bids, self.directory / "fmriprep"
        names, labels = [*MOTION_COLUMNS, *(f"w_comp_cor_{n:02}" for n in range(194))], nib.load(atlas)
        mask = nib.Nifti1Image((labels.get_fdata() > 0).astype(np.uint8), labels.affine)
        confounds_text = pd.DataFrame(self.rng.normal(0, 0.01, (500, 200)), columns=names).to_csv(sep="\t", index=False)
        for image in raw.rglob("*_bold.nii.gz"):
            (directory / image.relative_to(raw)).parent.mkdir(parents=True, exist_ok=True)
            stem = str(directory / image.relative_to(raw)).removesuffix("_bold.nii.gz")
            os.link(image, f"{stem}_space-MNI152NLin2009cAsym_desc-preproc_bold.nii.gz")
            mask.to_filename(f"{stem}_space-MNI152NLin2009cAsym_desc-brain_mask.nii.gz")
            rows = confounds_text.splitlines(keepends=True)[: 1 + nib.load(image).shape[3]]
            Path(f"{stem}_desc-confounds_timeseries.tsv").write_text("".join(rows))
        return directory

    @cached_property
    def xcpd(self) -> Path:
        directory = shutil.copytree(self.tables, self.directory / "xcp_d", copy_function=os.link)
        (directory / "dataset_description.json").unlink()
        for series in directory.rglob("*_timeseries.tsv"):
            flags = pd.DataFrame({"framewise_displacement": [0] * (series.read_text().count("\n") - 1)})
            save_table(flags, series.with_name(series.name.replace("timeseries", "outliers")))
        return directory

    @cached_property
    def series(self) -> Path:
        "Time series that braintl did not write, so their columns are checked."
        directory = shutil.copytree(self.tables, self.directory / "series", copy_function=os.link)
        (directory / "dataset_description.json").unlink()
        return directory

    @cached_property
    def hcp(self) -> tuple[Path, Path]:
        write_hcp(root := self.directory / "hcp", HcpDesign(self.subject_count, tasks=("MOTOR",), grid_side=12))
        return root, root / "atlas.nii.gz"

    @cached_property
    def maps(self) -> tuple[Path, Path]:
        "A map for each subject and class."
        atlas, rows = nib.load(self.bids[1]), []
        for map_index, label in enumerate(CLASSES * self.subject_count):
            values = self.rng.standard_normal(atlas.shape, dtype=np.float32)
            nib.Nifti1Image(values, atlas.affine).to_filename(self.directory / f"map{map_index}.nii.gz")
            rows.append({"path": f"map{map_index}.nii.gz", "subject": map_index // len(CLASSES), "label": label})
        return save_table(pd.DataFrame(rows), self.directory / "maps.tsv"), self.bids[1]

    @cached_property
    def sample_table(self) -> Path:
        return save_table(self.target.table.drop(columns="person").join(self.target.X), self.directory / "samples.tsv")

    @cached_property
    def large_atlas(self) -> Path:
        "Five regions per subject, in a ball of 1.5 litres at 1 mm."
        coordinates = np.indices((46, 55, 46)).reshape(3, -1).T
        is_inside = np.linalg.norm(coordinates - coordinates.mean(axis=0), axis=1) < 17.75
        codes = is_inside * (
            1 + KDTree(self.rng.choice(coordinates[is_inside], 5 * self.subject_count, False)).query(coordinates)[1]
        )
        codes = codes.reshape(46, 55, 46).astype(np.int16).repeat(4, 0).repeat(4, 1).repeat(4, 2)
        affine = nib.affines.from_matvec(np.eye(3), [-90, -125, -71])
        nib.Nifti1Image(codes, affine).to_filename(path := self.directory / "space-MNI152_dseg.nii.gz")
        return path

    @cached_property
    def long_run(self) -> Path:
        "Ten volumes per subject, of 16-bit noise at 4 mm."
        block = self.rng.normal(1000, 20, (46, 55, 46, 10)).astype(np.int16)
        image = nib.Nifti1Image(block, nib.affines.from_matvec(4 * np.eye(3), [-88.5, -123.5, -69.5]))
        image.header.set_data_shape((46, 55, 46, 10 * self.subject_count))
        image.header.set_data_offset(352)
        with igzip.open(path := self.directory / "space-MNI152_bold.nii.gz", "wb") as file:
            file.writelines([image.header.binaryblock, bytes(4), *[block.tobytes(order="F")] * self.subject_count])
        return path

    @cached_property
    def source_and_target(self) -> tuple[Samples, Samples]:
        "Two sources, which together are the size of the target."
        samples = self["simulate_samples"]
        is_source, is_odd = samples.table["dataset"] == "study-a", samples.table["subject"].astype(int) % 2 == 1
        samples = replace(
            samples, table=samples.table.assign(dataset=samples.table["dataset"].mask(is_source & is_odd, "c"))
        )
        return samples.take(is_source.to_numpy()), samples.take(~is_source.to_numpy())

    @cached_property
    def time_locked(self) -> tuple[Samples, Samples]:
        "A source and a target with the same subjects and the same trial sequence."
        index = pd.MultiIndex.from_product(
            [range(self.subject_count), (1, 2), range(16)], names=["subject", "session", "t"]
        )
        table = index.to_frame(index=False).eval("onset = 9.0 * t").eval("person = subject")
        table["label"], source_and_target = np.take(CLASSES, table["t"] % 4), []
        for name in ("source", "target"):
            X = self.design.patterns[table["t"] % 4] + self.rng.normal(size=(len(table), REGION_COUNT))
            source_and_target.append(Samples(pd.DataFrame(X), table.assign(dataset=name)))
        return source_and_target[0], source_and_target[1]

    def get_method_samples(self, method: str) -> tuple[Samples, Samples]:
        return self.time_locked if METHODS[method].is_time_locked else self.source_and_target

    @property
    def target(self) -> Samples:
        return self.source_and_target[1]

    @property
    def decoder(self) -> TransferDecoder:
        return self["TransferDecoder.fit, auto"]

    @cached_property
    def predictions(self) -> pd.DataFrame:
        return self.target.table.assign(predicted=self["TransferDecoder.predict, auto"])

    def get_output_path(self, label: str, name: str) -> Path:
        "Return the path of the output `name`, running the call `label` that writes it."
        self[label]
        return self.directory / name

    def prepare_download_cache(self) -> Path:
        "Return a cache directory that holds the stop-signal download."
        if not (data_directory := os.environ.get("BRAINTL_DATA")):
            raise SystemExit("Set BRAINTL_DATA to the directory of real data.")
        shutil.copytree(Path(data_directory, "stop-signal-originals"), self.directory / "cache/stop-signal")
        return self.directory / "cache"


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    variant: str
    arguments: Callable[[Inputs], tuple[Any, ...]]  # a dictionary at the end holds the keywords
    has_fixed_size: bool = False

    @property
    def label(self) -> str:
        name = self.function.__qualname__.replace("TransferEstimator", "TransferDecoder")  # inherited methods
        return name + f", {self.variant}" * bool(self.variant)


def build_method_calls(method: str) -> list[Call]:
    variant, settings = (f"{method}, 10 epochs", {"epochs": 10}) if METHODS[method].requires_torch else (method, {})

    def get_fit_arguments(inputs: Inputs) -> tuple[Any, ...]:
        source = inputs.get_method_samples(method)[0]
        return TransferDecoder(method, **settings), source.X, source.table["label"], source.domains

    def get_predict_arguments(inputs: Inputs) -> tuple[Any, ...]:
        target = inputs.get_method_samples(method)[1]
        return inputs[f"TransferDecoder.fit, {variant}"], target.X, target.domains

    return [
        Call(TransferDecoder.fit, variant, get_fit_arguments),
        Call(TransferDecoder.predict, variant, get_predict_arguments),
    ]


def get_regressor_arguments(inputs: Inputs) -> tuple[Any, ...]:
    source = inputs.get_method_samples("auto")[0]
    return TransferRegressor(), source.X, pd.factorize(source.table["label"], sort=True)[0], source.domains


def get_first_run(inputs: Inputs) -> tuple[pd.DataFrame, pd.DataFrame]:
    run = inputs.target.take(inputs.target.table.eval("subject == '01' and session == '1'").to_numpy())
    return run.X, run.domains


def get_clip_plan_arguments(inputs: Inputs) -> tuple[Any, ...]:
    studies = [inputs["find_study"]]
    return studies, select_classes(collect_labels(studies), ())


def get_study_paths(inputs: Inputs) -> list[Path]:
    return [inputs.studies / "study-a", inputs.studies / "study-b"]


def get_compare_options(inputs: Inputs) -> dict[str, Any]:
    "Return the keywords of `compare`. It runs in one process, because the memory of workers is not measured."
    return {"atlas": inputs.bids[1], "grid": ComparisonGrid(["auto"], repeats=2), "execution": ExecutionOptions(jobs=1)}


FEW_SHOT, ONE_EPOCH = Protocol("few-shot", ("01", "02")), TrainingOptions(epochs=1)
FIGURES = ("plot_scores", "plot_subjects", "plot_confusion", "plot_alignment", "plot_regions", "plot_brain")
GROUPS = {
    "workflows": [
        Call(simulate, "", lambda inputs: (inputs.directory / "simulated", inputs.design)),
        Call(extract, "", lambda inputs: (inputs.bids[0], inputs.directory / "extracted", {"atlas": inputs.bids[1]})),
        Call(
            transfer,
            "",
            lambda inputs: (*get_study_paths(inputs), inputs.directory / "results", {"atlas": inputs.bids[1]}),
        ),
        Call(
            predict,
            "",
            lambda inputs: (
                inputs.get_output_path("transfer", "results"),
                inputs.studies / "study-b",
                inputs.directory / "predictions",
            ),
        ),
        Call(
            compare,
            "auto in one process",
            lambda inputs: (get_study_paths(inputs), inputs.directory / "grid", get_compare_options(inputs)),
        ),
        Call(
            train,
            "one epoch",
            lambda inputs: (
                inputs.bids[0],
                None,
                inputs.directory / "net",
                {"atlas": inputs.bids[1], "training": ONE_EPOCH},
            ),
        ),
        Call(demo, "", lambda inputs: (inputs.directory / "demo",), has_fixed_size=True),
        Call(
            demo,
            "real",
            lambda inputs: (inputs.prepare_download_cache().with_name("real"), {"real": True}),
            has_fixed_size=True,
        ),
    ],
    "reading": [
        Call(find_study, "", lambda inputs: inputs.bids),
        Call(load, "BIDS images", lambda inputs: inputs.bids),
        Call(load, "fMRIPrep", lambda inputs: (f"{inputs.bids[0]}::derivatives={inputs.fmriprep}", inputs.bids[1])),
        Call(load, "extracted tables", lambda inputs: (inputs.tables,)),
        Call(load, "time series", lambda inputs: (inputs.series,)),
        Call(load, "XCP-D", lambda inputs: (inputs.xcpd,)),
        Call(load, "HCP", lambda inputs: inputs.hcp),
        Call(load, "list of maps", lambda inputs: inputs.maps),
        Call(load, "table of samples", lambda inputs: (inputs.sample_table,)),
        Call(load_atlas, "", lambda inputs: (inputs.large_atlas,)),
        Call(region_signals, "", lambda inputs: (inputs.long_run, inputs["load_atlas"])),
        Call(combine, "", lambda inputs: (inputs.source_and_target,)),
        Call(simulate_samples, "", lambda inputs: (inputs.design,)),
        Call(fetch_stop_signal, "downloaded", lambda inputs: (inputs.prepare_download_cache(),), has_fixed_size=True),
    ],
    "methods": [call for method in METHODS for call in build_method_calls(method)],
    "decoder": [
        Call(TransferRegressor.fit, "", get_regressor_arguments),
        Call(
            TransferRegressor.predict_interval,
            "",
            lambda inputs: (inputs["TransferRegressor.fit"], inputs.target.X, inputs.target.domains),
        ),
        Call(
            TransferDecoder.predict_proba, "", lambda inputs: (inputs.decoder, inputs.target.X, inputs.target.domains)
        ),
        Call(TransferDecoder.transform, "", lambda inputs: (inputs.decoder, inputs.target.X, inputs.target.domains)),
        Call(
            TransferDecoder.score,
            "",
            lambda inputs: (inputs.decoder, inputs.target.X, inputs.predictions["label"], None, inputs.target.domains),
        ),
        Call(TransferDecoder.calibrate, "one run", lambda inputs: (inputs.decoder, *get_first_run(inputs))),
        Call(
            export_weights,
            "",
            lambda inputs: (
                inputs["TransferDecoder.calibrate, one run"],
                inputs.directory / "weights.nii.gz",
                {"atlas": inputs.bids[1]},
            ),
        ),
        Call(TransferDecoder.save, "", lambda inputs: (inputs.decoder, inputs.directory / "model")),
        Call(TransferDecoder.load, "", lambda inputs: (inputs.get_output_path("TransferDecoder.save", "model"),)),
        Call(Protocol.fit, "few-shot", lambda inputs: (FEW_SHOT, TransferDecoder(), *inputs.source_and_target)),
        Call(Protocol.decode, "calibrated", lambda inputs: (Protocol("calibrated"), inputs.decoder, inputs.target)),
        Call(Protocol.arrange_samples, "synchronised", lambda inputs: (Protocol("synchronised"), *inputs.time_locked)),
        Call(
            compute_decoder_patterns,
            "",
            lambda inputs: (inputs.decoder, inputs.source_and_target[0].X, inputs.source_and_target[0].domains),
        ),
    ],
    "scores": [
        Call(
            metrics.compute_score,
            "",
            lambda inputs: (inputs.predictions["label"], inputs.predictions["predicted"], inputs.target.domains),
        ),
        Call(metrics.compute_subject_scores, "", lambda inputs: (inputs.predictions,)),
        Call(metrics.compute_confusion_matrix, "", lambda inputs: (inputs.predictions, CLASSES)),
        Call(metrics.predict_from_order, "", lambda inputs: (inputs.source_and_target[0].table, inputs.target.table)),
        Call(run_permutation_test, "", lambda inputs: (inputs.target, inputs["TransferDecoder.predict, auto"])),
        Call(run_audit, "", lambda inputs: (TransferDecoder(), *inputs.source_and_target)),
        Call(plots.plot_scores, "", lambda inputs: ({"auto": inputs["compute_score"]}, 0.25)),
        Call(plots.plot_subjects, "", lambda inputs: (inputs["compute_subject_scores"], 0.25)),
        Call(plots.plot_confusion, "", lambda inputs: (inputs["compute_confusion_matrix"],)),
        Call(
            plots.plot_alignment,
            "",
            lambda inputs: (
                inputs.target.X.to_numpy(),
                inputs["TransferDecoder.transform"],
                inputs.predictions,
                inputs.predictions.index % 2 == 0,
            ),
        ),
        Call(plots.plot_regions, "", lambda inputs: (inputs["compute_decoder_patterns"],)),
        Call(
            plots.plot_brain,
            "",
            lambda inputs: (
                (atlas := load_atlas(inputs.bids[1])).to_image(inputs["compute_decoder_patterns"]),
                atlas.regions > 0,
                list(CLASSES),
            ),
        ),
        Call(
            render_report,
            "six figures",
            lambda inputs: ("", "", [], [Section(name, figure=inputs[name]) for name in FIGURES]),
        ),
    ],
    "networks": [
        Call(plan_clips, "", get_clip_plan_arguments),
        Call(
            read_clips,
            "",
            lambda inputs: (
                inputs["find_study"],
                inputs["plan_clips"],
                ExecutionOptions(cache=inputs.directory / "clips"),
            ),
        ),
        Call(Network.fit, "one epoch", lambda inputs: (Network(inputs["plan_clips"]), inputs["read_clips"], ONE_EPOCH)),
        Call(Network.decode, "", lambda inputs: (inputs["Network.fit, one epoch"], inputs["read_clips"])),
        Call(Network.save, "", lambda inputs: (inputs["Network.fit, one epoch"], inputs.directory / "network")),
        Call(Network.load, "", lambda inputs: (inputs.get_output_path("Network.save", "network"),)),
        Call(
            compute_saliency,
            "",
            lambda inputs: (inputs["Network.fit, one epoch"], inputs["read_clips"], next(iter(SALIENCY_METHODS))),
        ),
    ],
}
CALLS = {call.label: call for calls in GROUPS.values() for call in calls}

"""One picture of a finished run: learning curves, and the test rows' ROC curve and calibration."""

import textwrap
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recsys.metrics import Curves, Scores
from recsys.storage import atomic_path
from recsys.training.progress import Progress

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TRAIN, _VALID, _TEST = "tab:blue", "tab:orange", "tab:green"
_GUIDE: dict[str, Any] = {"color": "gray", "linestyle": ":", "linewidth": 1}
_TITLE_COLUMNS = 110
_TITLE_LINES = 4


def write_picture(path: Path, progress: Progress, test: Scores, curves: Curves, *, data_source: str) -> None:
    from matplotlib import style
    from matplotlib.figure import Figure

    # A path may hold bytes that are no text, and dollar signs that are no mathematics.
    source = data_source.encode(errors="replace").decode()
    # The user's own style could ask for LaTeX.
    with style.context(["default", {"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}]):
        figure = Figure(figsize=(11, 8.5))
        figure.subplots_adjust(left=0.08, right=0.97, bottom=0.07, top=0.86, wspace=0.22, hspace=0.32)
        figure.suptitle(textwrap.fill(f"data_source: {source}", _TITLE_COLUMNS, max_lines=_TITLE_LINES))
        (loss, auc), (roc, calibration) = figure.subplots(2, 2)
        _draw_loss(loss, progress)
        _draw_auc(auc, progress)
        _draw_roc(roc, test, curves)
        _draw_calibration(calibration, test, curves)
        with atomic_path(path) as draft, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
            figure.savefig(draft, metadata={"data_source": source})


def _draw_loss(axes: "Axes", progress: Progress) -> None:
    steps = [epoch.step for epoch in progress.history]
    axes.plot([p.step for p in progress.losses], [p.loss for p in progress.losses], _TRAIN, label="training")
    losses = [epoch.valid.logloss for epoch in progress.history]
    axes.plot(steps, losses, "o-", color=_VALID, label="validation")
    if progress.best is not None:
        axes.axvline(progress.best.step, label=f"epoch {progress.best.epoch}, kept", **_GUIDE)
    axes.set(title="Log loss", xlabel="step", xlim=(0, None))
    axes.legend()


def _draw_auc(axes: "Axes", progress: Progress) -> None:
    scored = [epoch for epoch in progress.history if epoch.valid.auc is not None]
    axes.set(title="Validation AUC", xlabel="epoch")
    if not scored:
        _say_undefined(axes, progress.history[-1].valid)
        return
    axes.plot([e.epoch for e in scored], [e.valid.merit for e in scored], "o-", color=_VALID)
    if progress.best is not None:
        axes.axvline(progress.best.epoch, **_GUIDE)
    axes.set_xlim(0.5, len(progress.history) + 0.5)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.ticklabel_format(axis="y", useOffset=False)


def _draw_roc(axes: "Axes", test: Scores, curves: Curves) -> None:
    axes.set(title=f"ROC, {test.rows:,} test rows", xlabel="false positive rate", ylabel="true positive rate")
    if test.auc is None:
        _say_undefined(axes, test)
        return
    label = f"AUC {test.auc:.4f}, PR-AUC {test.pr_auc:.4f}"
    axes.plot(curves.false_positive_rates, curves.true_positive_rates, _TEST, label=label)
    axes.plot([0, 1], [0, 1], **_GUIDE)
    axes.legend(loc="lower right")


def _draw_calibration(axes: "Axes", test: Scores, curves: Curves) -> None:
    axes.set(title="Calibration, by tenth of the test rows", xlabel="mean prediction", ylabel="mean label")
    (line,) = axes.plot(curves.predicted, curves.observed, "o-", color=_TEST)
    axes.axline((0, 0), slope=1, **_GUIDE)
    if test.calibration is not None:
        axes.legend([line], [f"predicted / actual {test.calibration:.3f}"], loc="lower right")


def _say_undefined(axes: "Axes", scores: Scores) -> None:
    axes.text(0.5, 0.5, f"undefined: {scores.auc_undefined}", ha="center", va="center")
    axes.set(xticks=[], yticks=[])

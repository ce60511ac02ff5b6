"""Plots of a finished run's learning curves, ROC curves and calibration, and the features' importance."""

import textwrap
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recsys.errors import ConfigError, require
from recsys.metrics.pooled import Curves
from recsys.metrics.scores import METRICS, Scores, TaskScores
from recsys.storage import atomic_path
from recsys.training.progress import Progress

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TRAIN, _VALID, _TEST = "tab:blue", "tab:orange", "tab:green"
_GUIDE: dict[str, Any] = {"color": "gray", "linestyle": ":", "linewidth": 1}
_TITLE_COLUMNS = 110
_TITLE_LINES = 4
_MOST_TASKS = 20
_MOST_FEATURES = 40
_CHART_MARK = "recsys permutation importance"
_DRAWN = ("auc", "gauc", "ndcg", "rmse", "rmsle")


@contextmanager
def drawing(
    path: Path, size: tuple[float, float], metadata: dict[str, str] | None = None
) -> Iterator["Figure"]:
    """A figure that is saved once the block ends."""
    from matplotlib import style
    from matplotlib.figure import Figure

    # The user's own style could ask for LaTeX, and a name may hold dollar signs that are no mathematics.
    with (
        style.context(["default", {"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}]),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield (figure := Figure(figsize=size))
        figure.savefig(path, format="png", metadata=metadata)


def write_summary_plot(
    path: Path,
    progress: Progress,
    test: Scores | None,
    curves: Mapping[str, Curves],
    *,
    data_source: str,
    is_log_loss: bool,
) -> None:
    """`curves` are by label. With `dataset.labels` each task has a row of its own, under the loss."""
    source = data_source.encode(errors="replace").decode()  # A path may hold bytes that are no text.
    valid = progress.history[-1].valid
    labels = list((valid or test or Scores(None, None, 0)).tasks)[:_MOST_TASKS]
    width, height = (15, 3.6 * (len(labels) + 1) + 1.3) if labels else (11, 8.5)
    with atomic_path(path) as draft, drawing(draft, (width, height), {"data_source": source}) as figure:
        edges = {"bottom": 0.6 / height, "top": 1 - 1.2 / height}
        figure.subplots_adjust(left=0.08, right=0.97, wspace=0.22, hspace=0.32, **edges)
        title = textwrap.fill(f"data_source: {source}", _TITLE_COLUMNS, max_lines=_TITLE_LINES)
        figure.suptitle(title, y=1 - 0.17 / height)
        grid = figure.add_gridspec(*((len(labels) + 1, 3) if labels else (2, 2)))
        _draw_loss(figure.add_subplot(grid[0, :] if labels else grid[0]), progress, alone=not is_log_loss)
        for row, label in enumerate(labels or [None], 1):
            cells = [grid[row, at] for at in range(3)] if labels else [grid[at] for at in (1, 2, 3)]
            if valid is not None:
                _draw_validation(figure.add_subplot(cells[0]), progress, label)
            if test is None:
                continue
            scores, roc = test.tasks.get(label or "", test), figure.add_subplot(cells[1])
            if drawn := curves.get(label or next(iter(curves), "")):
                _draw_roc(roc, scores, drawn)
                _draw_calibration(figure.add_subplot(cells[2]), scores, drawn)
            else:
                _say(roc, textwrap.fill(f"test: {scores}", _TITLE_COLUMNS // 2))


def check_chart(path: Path, mark: str = _CHART_MARK) -> None:
    """A chart that the user names replaces an earlier one, and no other file."""
    require("chart", str(path), path.suffix.lower() == ".png", "a .png file")
    if path.exists():
        with path.open("rb") as file:
            if mark.encode() not in file.read(1000):
                raise ConfigError(
                    f"chart {str(path)!r} exists and is not an earlier chart; name another file"
                )


def write_importance(
    path: Path, importance: Mapping[str, Mapping[str, float]], regressions: Collection[str], note: str
) -> None:
    features = list(importance)[:_MOST_FEATURES][::-1]
    labels = list(importance[features[0]])[:_MOST_TASKS]
    with drawing(
        path, (2.5 + 3.2 * len(labels), 1.5 + 0.25 * len(features)), {"Title": _CHART_MARK}
    ) as figure:
        figure.set_layout_engine("constrained")
        figure.suptitle("What shuffling each feature costs" + (note and f"\n({note})"), wrap=True)
        for label, axes in zip(
            labels, figure.subplots(1, len(labels), sharey=True, squeeze=False)[0], strict=True
        ):
            names = [name[:40] for name in features]
            axes.barh(range(len(features)), [importance[name][label] for name in features], tick_label=names)
            axes.set(
                title=label, xlabel="rise of the error, as a share" if label in regressions else "loss of AUC"
            )


def _draw_loss(axes: "Axes", progress: Progress, *, alone: bool) -> None:
    """`alone` leaves validation out, as none of its metrics is the tasks' summed loss, or a user's own."""
    axes.plot([p.step for p in progress.losses], [p.loss for p in progress.losses], _TRAIN, label="training")
    if points := [(e.step, e.valid.logloss) for e in progress.history if e.valid and not alone]:
        axes.plot(*zip(*points, strict=True), "o-", color=_VALID, label="validation")
    if progress.best is not None:
        axes.axvline(progress.best.step, label=f"epoch {progress.best.epoch}, kept", **_GUIDE)
    axes.set(title="Loss" if alone else "Log loss", xlabel="step", xlim=(0, None))
    axes.legend()


def _draw_validation(axes: "Axes", progress: Progress, label: str | None) -> None:
    history = {e.epoch: e.valid.tasks.get(label or "", e.valid) for e in progress.history if e.valid}
    last = history[len(progress.history)]
    names = [name for name in _DRAWN if getattr(last, name) is not None]
    titles = ", ".join(METRICS[name][0] for name in names) or "AUC"
    axes.set(title=f"{label}: validation {titles}" if label else f"Validation {titles}", xlabel="epoch")
    if not names:
        _say(axes, f"undefined: {last.auc_undefined or 'there are no rows'}")
        return
    for name, color in zip(names, (_VALID, "tab:red", "tab:purple"), strict=False):
        values = [getattr(scores, name) for scores in history.values()]
        axes.plot(list(history), values, "o-", color=color, label=METRICS[name][0])
    if len(names) > 1:
        axes.legend()
    if progress.best is not None:
        axes.axvline(progress.best.epoch, **_GUIDE)
    axes.set_xlim(0.5, len(progress.history) + 0.5)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.ticklabel_format(axis="y", useOffset=False)


def _draw_roc(axes: "Axes", test: TaskScores, curves: Curves) -> None:
    axes.set(title=f"ROC, {test.rows:,} test rows", xlabel="false positive rate", ylabel="true positive rate")
    if test.auc is None:
        _say(axes, f"undefined: {test.auc_undefined}")
        return
    label = f"AUC {test.auc:.4f}, PR-AUC {test.pr_auc:.4f}"
    if test.gauc is not None:
        label += f"\nGAUC {test.gauc:.4f}, NDCG {test.ndcg:.4f}"
    axes.plot(curves.false_positive_rates, curves.true_positive_rates, _TEST, label=label)
    axes.plot([0, 1], [0, 1], **_GUIDE)
    axes.legend(loc="lower right")


def _draw_calibration(axes: "Axes", test: TaskScores, curves: Curves) -> None:
    axes.set(title="Calibration, by tenth of the test rows", xlabel="mean prediction", ylabel="mean label")
    (line,) = axes.plot(curves.predicted, curves.observed, "o-", color=_TEST)
    axes.axline((0, 0), slope=1, **_GUIDE)
    if test.calibration is not None:
        axes.legend([line], [f"predicted / actual {test.calibration:.3f}"], loc="lower right")


def _say(axes: "Axes", text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", va="center")
    axes.set(xticks=[], yticks=[])

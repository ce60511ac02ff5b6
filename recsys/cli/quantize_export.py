"""The command that turns a finished run into a quantized artifact."""

import json
import shlex
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from hydra.core.config_store import ConfigStore

from recsys.cli.build import choose_device
from recsys.cli.export_report import REPORT_FILE, ExportReport, folder_bytes, report_tables
from recsys.cli.export_scoring import Scorer
from recsys.cli.finished_run import finished_run, held_out_rows, latest_run, read_metrics, refusing_bad_files
from recsys.cli.launch import ConfigError, launch
from recsys.cli.printing import field, override, sibling_command
from recsys.data import DataError, FeatureEncoder
from recsys.inference.artifact import write_artifact
from recsys.inference.mapped import map_model
from recsys.inference.tradeoffs import frequent_rows, worth_pruning
from recsys.layers import QuantizedEmbeddingBagCollection
from recsys.models.atomic import atomic_path
from recsys.models.storage import ENCODER_FOLDER, read_description
from recsys.training.run_folder import RunFolder

AUTO = "auto"


@dataclass
class ExportConfig:
    run: str | None
    output_dir: str | None
    bits: str
    max_auc_drop: float
    search_range: bool
    prune_below: int
    max_rows: int
    device: str

    def __post_init__(self) -> None:
        for key, holds, expected in (
            ("run", self.run != "", "a folder's path or null"),
            ("output_dir", self.output_dir != "", "a folder's path or null"),
            ("bits", self.bits in ("8", "4", "2", AUTO), "8, 4, 2 or auto"),
            ("max_auc_drop", 0 <= self.max_auc_drop <= 1, "from 0 to 1"),
            ("prune_below", self.prune_below >= 0, "at least 0"),
            ("max_rows", self.max_rows >= 1, "at least 1"),
        ):
            if not holds:
                raise ConfigError(f"{key} must be {expected}, got {getattr(self, key)!r}")


def main() -> None:
    ConfigStore.instance().store(name="quantize_export_schema", node=ExportConfig)
    launch(export, ExportConfig, config_name="quantize_export", user_errors=(DataError,))


def export(config: ExportConfig) -> None:
    device = choose_device(config.device)
    run = finished_run(latest_run() if config.run is None else Path(config.run).expanduser())
    output_dir, source = _output_dir(config, run), read_metrics(run)["data_source"]
    latest = " (the latest finished one)" if config.run is None else ""
    print(field("Run", shlex.quote(str(run.path)) + latest), flush=True)
    with refusing_bad_files():
        description = read_description(run.model)
        model = map_model(run.model, description)
    encoder = FeatureEncoder.load(run.model / ENCODER_FOLDER)
    masks = frequent_rows(description.tables, encoder, config.prune_below)

    scorer, not_scored = None, None
    try:
        scorer = Scorer(model, held_out_rows(run, encoder, config.max_rows), device)
    except DataError as error:
        if config.bits == AUTO:
            raise DataError(f"bits=auto needs the run's validation rows: {error}") from error
        not_scored = str(error)
    # A count per row, at 8 bytes, can rival the packed row. Warning of unknown ids needs only two.
    encoder = encoder.with_merged_counts()

    with refusing_bad_files():
        if scorer is not None and config.bits == AUTO:
            bits = scorer.choose_bits(
                masks, search_range=config.search_range, max_auc_drop=config.max_auc_drop
            )
        else:
            bits = {spec.name: int(config.bits) for spec in description.tables}
        keep = worth_pruning(description.tables, bits, masks)
        tables = QuantizedEmbeddingBagCollection.from_float(
            model.tables, bits, search_range=config.search_range, keep=keep
        )

    output_dir.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(output_dir) as draft:
        write_artifact(
            draft,
            tables,
            model.tower,
            description,
            encoder=encoder,
            data_source=source,
        )
        report = ExportReport(
            source,
            {key: getattr(config, key) for key in ("bits", "max_auc_drop", "search_range", "prune_below")},
            report_tables(model.tables, tables),
            folder_bytes(draft),
            {} if scorer is None else scorer.compare(tables),
            not_scored,
        )
        (draft / REPORT_FILE).write_text(json.dumps(report.as_json(), indent=2) + "\n", encoding="utf-8")
    print(f"\n{report}")
    print(field("Artifact", shlex.quote(str(output_dir))))
    print(
        field(
            "Next", f"{sibling_command('predict')} {override('run', output_dir)} input=FILE output=FILE.csv"
        )
    )


def _output_dir(config: ExportConfig, run: RunFolder) -> Path:
    if config.output_dir is None:
        name = "export_auto" if config.bits == AUTO else f"export_{config.bits}bit"
        paths = (run.path / (name if number == 1 else f"{name}_{number}") for number in count(1))
        return next(path for path in paths if not path.exists())
    path = Path(config.output_dir).expanduser()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ConfigError(
            f"output_dir {str(path)!r} exists and is not an empty folder; an export never overwrites "
            "anything, so name a new folder or leave output_dir out"
        )
    # The finished folder is renamed into place, which needs a real name rather than "." or a link.
    return path.resolve() if path.exists() else path

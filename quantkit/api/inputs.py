"""Opening what a command was given: its runtime, its data, its calibration, and the place for its output."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, cast

from quantkit.calibration.file import Calibration, is_calibration_file, merge_shards
from quantkit.calibration.methods import RangeMethod
from quantkit.core.atomic import ensure_writable
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.options import CalibrationSource, DataOptions, MethodOptions, RuntimeOptions, StrPath
from quantkit.core.types import InputSpec
from quantkit.data.dataset import Dataset, ModelFacts, open_dataset
from quantkit.data.recipe import Recipe
from quantkit.graph.load import ModelSource, Source, load
from quantkit.graph.nodes import input_specs
from quantkit.graph.shapes import check_input_shapes
from quantkit.runtime.providers import Runtime, choose_runtime
from quantkit.tables.formats import read_table
from quantkit.tables.table import Table

RANDOM_DATA_WARNING = (
    "Random data calibrates poorly: the result is fit for timing, but its accuracy is unknown. Use --data."
)
_FILE_OPTIONS = ("data", "eval_data", "tokenizer", "labels", "calibration")


def runtime_of(options: RuntimeOptions) -> Runtime:
    return choose_runtime(options.get("provider", "cpu"), options.get("provider_option"), options.get("threads"))


def method_of(options: MethodOptions, stored: Calibration | Table | None = None) -> RangeMethod:
    if isinstance(stored, Table):
        if options.keys() & {"method", "percentile"}:
            raise UsageError(
                "A table holds finished ranges, so --method cannot apply. Pass a file from `quantkit calibrate`."
            )
        return RangeMethod("minmax")
    recorded = stored.method if stored else RangeMethod()
    name = options.get("method", "percentile" if "percentile" in options else recorded.name)
    if "percentile" in options and name != "percentile":
        raise UsageError(f"--percentile has no effect on --method {name}. Use --method percentile, or drop it.")
    return RangeMethod(name, options.get("percentile", recorded.percentile))


def writable(output: StrPath | None, options: Mapping[str, Any], *inputs: object) -> Path | None:
    """The output's path, once it is known that it can be written and is none of the command's inputs."""
    if output is None:
        return None
    named = [*inputs, *(options.get(key) for key in _FILE_OPTIONS)]
    named += [options[key].rpartition(":")[0] for key in ("reader", "metric") if key in options]
    flat = [each for given in named for each in (given if isinstance(given, list | tuple) else [given])]
    ensure_writable(Path(output), [Path(each) for each in flat if isinstance(each, str | PathLike)])
    return Path(output)


def load_for(output: StrPath | None, model: ModelSource, options: Mapping[str, Any]) -> tuple[Source, Path | None]:
    """The model, and its output's path: checked before the slow load, and again once the side files are known."""
    writable(output, options, model)
    source = load(model)
    return source, writable(output, options, source.files)


def data_specs(source: Source, shapes: Mapping[str, Sequence[int]]) -> list[InputSpec]:
    """The model's inputs, narrowed to the shapes that the data is to have."""
    check_input_shapes(source.model, shapes)
    return [
        replace(spec, shape=tuple(shapes[spec.name])) if spec.name in shapes else spec
        for spec in input_specs(source.model)
    ]


def dataset_of(source: Source, options: DataOptions, recorded: Recipe | None = None) -> Dataset | None:
    folder = source.path.absolute().parent if source.path else None
    facts = ModelFacts(data_specs(source, options.get("input_shape", {})), source.model.metadata_props, folder)
    return open_dataset(options, facts, recorded)


def evaluation_set(source: Source, options: Mapping[str, Any], recorded: Recipe | None) -> Dataset | None:
    """All of --eval-data, prepared as the other data is."""
    if "eval_data" not in options:
        return None
    others = {key: value for key, value in options.items() if key not in ("random", "reader", "limit")}
    return dataset_of(source, cast(DataOptions, others | {"data": options["eval_data"]}), recorded)


def require_data(options: DataOptions, also: str = "") -> None:
    if not options.keys() & {"data", "random", "reader"}:
        raise UsageError(f"No samples were given. Pass --data PATH{also}, --reader FILE.py:FUNCTION or --random N.")


def open_calibration(given: CalibrationSource | Sequence[CalibrationSource]) -> Calibration | Table:
    """Calibration files merged into one, or a single table of ranges."""
    sources: list[Path | bytes] = []
    for each in [given] if isinstance(given, str | bytes | PathLike) else given:
        if isinstance(each, bytes):
            sources.append(each)
        elif (path := Path(each)).is_dir():
            found = [file for file in sorted(path.rglob("[!.]*")) if is_calibration_file(file)]
            if not found:
                raise QuantkitError(f"{path}: holds no calibration files. Make them with `quantkit calibrate`.")
            sources += found
        elif not path.exists():
            raise QuantkitError(f"{path}: no such file. Make it with `quantkit calibrate`.")
        else:
            sources.append(path)
    tables = [each for each in sources if isinstance(each, Path) and not is_calibration_file(each)]
    if not sources or (tables and len(sources) > 1):
        raise UsageError("Pass the calibration files of one run, or a single table: tables cannot be merged.")
    return read_table(tables[0]) if tables else merge_shards(sources)

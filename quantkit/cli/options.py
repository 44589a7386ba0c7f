"""The option groups that commands share. A flag that is not given is not passed on, so defaults live in one place."""

from typing import Any, get_args

import click

from quantkit.cli.values import HOOK, NAMES, NUMBERS, PATH, SETTING, SHAPE, SIZE
from quantkit.core import options as kinds


class GroupedOption(click.Option):
    """An option that `--help` lists under a heading."""

    heading = "Options"


def option(*names: str, help: str, choices: Any = None, **settings: Any) -> GroupedOption:
    if choices is not None:
        settings |= {"type": click.Choice(get_args(choices)), "metavar": settings.get("metavar", "NAME")}
        help = f"{help} One of: {', '.join(get_args(choices))}."
    if not settings.get("multiple") and not settings.get("required"):
        settings["default"] = None
    return GroupedOption(names, help=help, **settings)


def flag(name: str, help: str) -> GroupedOption:
    return option(name, help=help, is_flag=True)


def under(heading: str, *options: GroupedOption) -> list[click.Parameter]:
    for each in options:
        each.heading = heading
    return list(options)


def model_argument(name: str = "model", **settings: Any) -> click.Argument:
    return click.Argument([name], type=PATH, **settings)


def output(what: str, required: bool = True) -> GroupedOption:
    return option("-o", "--output", type=PATH, metavar="FILE", required=required, help=f"Where to write {what}.")


def input_shape(effect: str) -> GroupedOption:
    return option("--input-shape", type=SHAPE, multiple=True, help=f"{effect}, as in images=1x3x640x640. Repeatable.")


def html() -> GroupedOption:
    return option(
        "--html", type=PATH, metavar="FILE", help="Also write a self-contained report page, even if a gate is missed."
    )


def markdown() -> GroupedOption:
    return flag("--markdown", "Print Markdown, for a CI summary.")


def target(effect: str) -> GroupedOption:
    return option("--target", choices=kinds.TargetName, help=effect)


def data() -> list[click.Parameter]:
    return under(
        "Data",
        option(
            "--data",
            type=PATH,
            help="A folder of images or arrays, one .npy or .npz file, a file that lists paths, or lines of text.",
        ),
        option("--random", type=int, metavar="N", help="Use N random samples. They calibrate poorly."),
        option("--reader", type=HOOK, help="A function that returns an iterable of {input name: array}."),
        option("--limit", type=int, metavar="N", help="Use at most N samples, chosen across folders."),
        option("--seed", type=int, metavar="N", help="Seed of --limit, --random and held-out samples. Default: 0."),
        input_shape("Sizes for an input's dynamic dimensions"),
        option(
            "--tokenizer",
            type=PATH,
            metavar="FILE",
            help="A tokenizer.json; --data is then a file with a text on each line.",
        ),
    ) + under(
        "Images",
        option(
            "--preset", choices=kinds.Preset, help="How images are prepared; the flags below override single steps."
        ),
        option("--size", type=SIZE, help="Height and width. Default: the model's."),
        option("--resize", choices=kinds.Resize, help="How an image is fitted to that size."),
        option("--interpolation", choices=kinds.Interpolation, help="Default: bilinear."),
        option("--scale", type=NUMBERS, help="In (pixel * scale - mean) / std, on pixels of 0..255. Default: 1/255."),
        option("--mean", type=NUMBERS, help="One number, or one for each channel in the model's order."),
        option("--std", type=NUMBERS, help="One number, or one for each channel in the model's order."),
        option("--layout", choices=kinds.Layout, help="Default: the model's."),
        option("--color", choices=kinds.Color, help="Default: rgb, or gray for one channel."),
    )


def method() -> list[click.Parameter]:
    return under(
        "Ranges",
        option(
            "--method",
            choices=kinds.Method,
            help="How a tensor's range is chosen. Default: the calibration file's, or auto.",
        ),
        option(
            "--percentile",
            type=float,
            metavar="P",
            help=f"For --method percentile. Default: {kinds.DEFAULT_PERCENTILE}.",
        ),
    )


def quantization(*own: GroupedOption) -> list[click.Parameter]:
    return under(
        "Quantization",
        target("The runtime that will run the model. Default: cpu."),
        *own,
        option("--activation-type", choices=kinds.ActivationType, metavar="TYPE", help="Default: the target's."),
        option(
            "--weight-type", choices=kinds.WeightType, metavar="TYPE", help="Default: int8. int4 needs --weight-only."
        ),
        option(
            "--per-channel/--per-tensor",
            is_flag=True,
            help="A weight scale for each output channel (the default), or one.",
        ),
        flag("--reduce-range", "Plain 7-bit weights, which saturate on no consumer."),
        option("--op-types", type=NAMES, help="Quantize only these operator types."),
        option(
            "--include", multiple=True, metavar="GLOB", help="Quantize only the nodes with these names. Repeatable."
        ),
        option(
            "--exclude",
            multiple=True,
            metavar="GLOB",
            help="Keep the nodes with these names in float. Repeatable; wins over --include.",
        ),
        option(
            "--skip", choices=kinds.Step, multiple=True, metavar="STEP", help="Switch an accuracy step off. Repeatable."
        ),
        flag("--dry-run", "Print the plan for each node, and write nothing."),
        flag("--force", "Write even a ruined result."),
    )


def gates(*own: GroupedOption) -> list[click.Parameter]:
    return under(
        "Gates (exit 3 if missed)",
        option("--min-sqnr", type=float, metavar="DB", help="The least SQNR of the worst float output."),
        option(
            "--min-agreement",
            type=float,
            metavar="PERCENT",
            help="The least agreement with float: top-1, or a detector's mAP.",
        ),
        *own,
    )


def eval_data() -> GroupedOption:
    return option(
        "--eval-data", type=PATH, help="Samples to check on. Without it, a gate holds a fifth of --data out of fitting."
    )


def runtime(sweep: bool = False) -> list[click.Parameter]:
    return under(
        "Runtime",
        option(
            "--provider",
            metavar="NAME",
            help="The execution provider: cpu (the default), cuda, tensorrt, directml, openvino and others.",
        ),
        option("--provider-option", type=SETTING, multiple=True, help="An option for that provider. Repeatable."),
        option(
            "--threads",
            type=int,
            metavar="N",
            multiple=sweep,
            help="The runtime's threads. Default: a core each." + " Repeat it to sweep." * sweep,
        ),
    )


def common() -> list[click.Parameter]:
    return under(
        "Output",
        flag("--json", "Print one JSON object."),
        flag("--quiet", "Print no progress, notes or summary of a written file; warnings and errors remain."),
        flag("--verbose", "Print more, and tracebacks."),
        option("--config", type=PATH, metavar="FILE", help="Read options from a TOML or JSON file. Flags win."),
    )

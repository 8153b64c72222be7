"""The `viewgrain` command. Each subcommand imports what it needs, so that `--help` is instant."""

from __future__ import annotations

import argparse
import ast
import contextlib
import json
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import viewgrain as vg
from viewgrain.core.errors import DataError, plain_text

_BAD_DATA, _BAD_USAGE, _INTERRUPTED, _BROKEN_PIPE = 1, 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_USAGE, f"viewgrain: {plain_text(message)}. See '{self.prog} --help'.\n")


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError):
            return name, parse(value)
    return name, value


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="viewgrain", description="Inspect, check, convert and time vision and 3D datasets for JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        run: Any, summary: str, path: str = "the dataset, or each of its parts", nargs: str = "+"
    ) -> argparse.ArgumentParser:
        sub: argparse.ArgumentParser = commands.add_parser(run.__name__[1:], help=summary, description=summary)
        sub.set_defaults(run=run)
        sub.add_argument("path", metavar="PATH", help=path, nargs=nargs)
        sub.add_argument("--layout", help="read the dataset as this layout instead of detecting one")
        sub.add_argument("--split", action="append", metavar="NAME", help="read only this split; may be repeated")
        sub.add_argument(
            "--option",
            "-o",
            action="append",
            type=_option,
            default=[],
            metavar="NAME=VALUE",
            help="any other option of vg.open, such as first=1000 or shape=[64,48,3]; may be repeated",
        )
        return sub

    info = command(_info, "Describe a dataset's layout, fields, classes and splits.")
    info.add_argument("--json", action="store_true", help="print JSON")

    command(_check, "Decode every record, verify checksums, list bad records, and test boxes and cameras.")

    show = command(_show, "Draw a contact sheet, with objects, masks, depth, cameras and epipolar lines.")
    show.add_argument("--picture", default="viewgrain-show.png", metavar="FILE", help="where to save the sheet")

    convert = command(_convert, "Write a dataset as ArrayRecord, LMDB, HDF5 or TFDS shards.")
    convert.add_argument("destination", metavar="DEST", help="a new or empty folder")
    convert.add_argument(
        "--format",
        default="arrayrecord",
        choices=["arrayrecord", "lmdb", "hdf5", "tfds"],
        help="the shards' format (default: %(default)s)",
    )
    convert.add_argument("--overwrite", action="store_true", help="replace a converted dataset at DEST")
    convert.add_argument(
        "--limit",
        type=int,
        metavar="N",
        help="convert only the first N records; a later run with a larger N extends DEST",
    )
    convert.add_argument("--shard-size", type=int, metavar="N", help="records per shard")
    convert.add_argument("--workers", type=int, metavar="N", help="worker processes (default: one per core)")
    convert.add_argument("--scheduler", metavar="ADDRESS", help="convert on the cluster of this Dask scheduler")
    convert.add_argument(
        "--max-side", type=int, metavar="PIXELS", help="shrink views to at most this longer side (lossy)"
    )
    convert.add_argument(
        "--quality", type=int, metavar="Q", help="store opaque pictures as JPEG of this quality, 1 to 100 (lossy)"
    )
    convert.add_argument(
        "--codec", choices=["zstd"], help="store pixel data, except JPEGs, in a lossless form that decodes faster"
    )
    convert.add_argument("--quiet", action="store_true", help="hide the progress bar")

    bench = command(_bench, "Time a recipe on a dataset, stage by stage.")
    bench.add_argument(
        "--recipe",
        metavar="NAME",
        help="one of vg.recipes, or MODULE:FUNCTION for your own function of a source, whose steps are also checked "
        "for repeatability (default: chosen from the dataset's fields)",
    )
    bench.add_argument("--batch-size", type=int, metavar="N", help="samples per batch")
    bench.add_argument(
        "--seconds", type=float, default=10.0, metavar="S", help="how long to measure (default: %(default)g)"
    )

    summary = "Fetch one of DeepMind's multi-object datasets. Run it again to resume."
    download = commands.add_parser("download", help=summary, description=summary)
    download.set_defaults(run=_download)
    download.add_argument(
        "name", metavar="NAME", help="clevr_with_masks, multi_dsprites, objects_room, tetrominoes or cater_with_masks"
    )
    download.add_argument("destination", metavar="DEST", help="the folder for its files")
    download.add_argument(
        "--variant",
        action="append",
        default=[],
        metavar="NAME",
        help="the variant to fetch, such as binarized or test; may be repeated",
    )
    download.add_argument("--base-url", metavar="URL", help="fetch from this mirror of the public bucket")
    download.add_argument("--quiet", action="store_true", help="hide the progress bar")

    demo = command(
        _demo, "Train a tiny model over several CPU devices.", "your pictures (default: generated ones)", "*"
    )
    demo.add_argument("--steps", type=int, default=150, metavar="N", help="training steps (default: %(default)s)")
    demo.add_argument(
        "--picture", default="viewgrain-demo.png", metavar="FILE", help="where to save a picture of the batches"
    )
    return parser


def _open_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"layout": arguments.layout, "split": arguments.split} | dict(arguments.option)


def _info(arguments: argparse.Namespace) -> None:
    from viewgrain.commands.info import describe, to_text
    from viewgrain.inputs import examined

    facts = describe(examined(arguments.path, _open_options(arguments)))
    print(json.dumps(facts, indent=2) if arguments.json else to_text(facts))


def _check(arguments: argparse.Namespace) -> int:
    return 0 if vg.check(arguments.path, **_open_options(arguments)) else _BAD_DATA


def _show(arguments: argparse.Namespace) -> None:
    vg.show(arguments.path, **_open_options(arguments)).save(arguments.picture)
    print(f"Saved {arguments.picture}")


def _convert(arguments: argparse.Namespace) -> None:
    converted = vg.convert(
        arguments.path,
        arguments.destination,
        arguments.format,
        overwrite=arguments.overwrite,
        limit=arguments.limit,
        shard_size=arguments.shard_size,
        workers=arguments.workers,
        scheduler=arguments.scheduler,
        max_side=arguments.max_side,
        quality=arguments.quality,
        codec=arguments.codec,
        progress=not arguments.quiet,
        **_open_options(arguments),
    )
    print(f"Wrote {len(converted):,} records to {arguments.destination} as {arguments.format}.")


def _bench(arguments: argparse.Namespace) -> None:
    from viewgrain.commands.bench import run

    run(vg.open(arguments.path, **_open_options(arguments)), arguments.recipe, arguments.batch_size, arguments.seconds)


def _download(arguments: argparse.Namespace) -> None:
    from viewgrain.conversion.download import download

    files = download(arguments.name, arguments.destination, arguments.variant, arguments.base_url, not arguments.quiet)
    print(f"{files[0]}{f' and {len(files) - 1} more files are' if files[1:] else ' is'} ready for `viewgrain convert`.")


def _demo(arguments: argparse.Namespace) -> None:
    from viewgrain.commands.demo import run

    source = vg.open(arguments.path, **_open_options(arguments)) if arguments.path else None
    run(source, arguments.steps, arguments.picture)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    logging.basicConfig(format="viewgrain: %(message)s")
    try:
        status: int = arguments.run(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE if arguments.run is _check else 0  # A check that was cut short has passed nothing.
    except (DataError, OSError, ValueError, TypeError, ImportError) as error:
        print(f"viewgrain: {plain_text(str(error))}", file=sys.stderr)
        return _BAD_DATA if isinstance(error, DataError | OSError) else _BAD_USAGE
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status

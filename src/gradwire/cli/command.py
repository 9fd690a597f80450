"""Parse the command line, and report when the script ends."""

import argparse
import atexit
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from gradwire.cli import script
from gradwire.cli.model_discovery import ModelDiscovery, notify
from gradwire.core.extras import MissingExtraError, require
from gradwire.watching import Report

Outputs = list[tuple[Path | None, Callable[[Report], str]]]


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command. The process exits with the script's own status."""
    parser = argparse.ArgumentParser(prog="gradwire")
    watch = parser.add_subparsers(dest="command", required=True).add_parser(
        "watch",
        help="run a script and report on its models' gradients",
        description="Run an unedited script as python would, then report on the gradients of each "
        "model that it trained. Options go before the script.",
        usage="%(prog)s [-h] [--every N] [--html FILE] [--json FILE] script [args ...]",
    )
    watch.add_argument("--every", type=_count, default=1, metavar="N", help="watch one step in N")
    watch.add_argument("--html", type=_file, metavar="FILE", help="also write a page with charts")
    watch.add_argument("--json", type=_file, metavar="FILE", help="also write the report as JSON")
    watch.add_argument("script", nargs=argparse.REMAINDER, help="the script, then its arguments")
    options = parser.parse_args(argv)
    command = options.script[options.script[:1] == ["--"] :]
    if not command:
        watch.error("name the script to run")
    try:
        source = Path(command[0]).read_bytes()
        for module in ("jinja2", "plotly") if options.html else ():
            require(module, "watch")  # now, rather than after hours of training
    except OSError as error:
        watch.exit(2, f"gradwire: cannot open {command[0]!r}: {error.strerror}.\n")
    except MissingExtraError as error:
        watch.exit(2, f"gradwire: --html: {error}\n")
    if os.environ.get("RANK", "0") == "0":  # under torchrun, only one rank reports
        outputs: Outputs = [(options.html, Report.to_html), (options.json, Report.to_json)]
        # Registered first, so it runs last: after the script's threads and its own exit handlers.
        atexit.register(
            _report_at_exit, ModelDiscovery(options.every), command[0], outputs, os.getpid()
        )
    script.run(source, command)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _file(text: str) -> Path:
    path = Path(text).absolute()  # the script may change the directory
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a directory; name a file")
    if path.suffix == ".py":  # `--html train.py --lr 1` would overwrite the script
        raise argparse.ArgumentTypeError(f"{text!r} is a script; name the file to write")
    return path


@script.keep_interrupt_status()
def _report_at_exit(discovery: ModelDiscovery, name: str, outputs: Outputs, pid: int) -> None:
    if os.getpid() != pid:  # a child that the script forked
        return
    reports = discovery.reports()
    if not reports:
        notify(f"{name} ran no backward pass through a torch.nn.Module, so there is no report.")
    for number, report in enumerate(reports, 1):
        for path, render in outputs:
            if path is not None:
                _write(
                    path.with_stem(f"{path.stem}-{number}") if number > 1 else path, render(report)
                )
    if not sys.stdout.closed:
        sys.stdout.flush()
    # The script may have redirected `sys.stdout`, which may also be unable to encode a name.
    out = sys.__stdout__
    if out is not None and not out.closed:
        out.reconfigure(errors="backslashreplace")
        for report in reports:
            print(file=out)
            report.show(out)
        out.flush()


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        notify(f"cannot write {path}: {error.strerror}.")
    else:
        notify(f"wrote {path}")

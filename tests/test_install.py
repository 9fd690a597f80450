"""Install gradwire as a user would, where there is only torch and what torch needs.

Those are linked from this environment, so nothing is downloaded. pip may use no index, so it
fails if gradwire declares anything else.
"""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.pages import BLOCK, ROOT

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="makes symbolic links"),
    pytest.mark.slow,
]

WITHOUT_EXTRAS = """
import importlib, importlib.util, sys, torch
import gradwire as gw

assert gw.__file__.startswith(sys.prefix), gw.__file__
for name in ("numpy", "rich", "plotly", "tensorboard", "transformers", "lightning", "pytest"):
    assert importlib.util.find_spec(name) is None, name

model = torch.nn.Sequential(torch.nn.Linear(1, 1))
watcher = gw.watch(model)
model(torch.ones(1)).backward()
report = watcher.report()
report.show(), report.save("report.json")
assert "<table>" in report._repr_html_()  # torch brings Jinja
assert all(getattr(gw, name) is not None for name in gw.__all__)

for extra, attempt in {
    "watch": lambda: report.save("report.html"),
    "tensorboard": lambda: report.to_tensorboard("runs"),
    "transformers": lambda: importlib.import_module("gradwire.integrations.transformers"),
    "lightning": lambda: importlib.import_module("gradwire.integrations.lightning"),
}.items():
    try:
        attempt()
    except gw.GradwireError as error:
        assert f"[{extra}]" in str(error), error
    else:
        raise AssertionError(f"No error without the {extra} extra")
"""


def needed_by(requirement, seen):
    """Yield the installed distributions that a requirement brings."""
    if (key := (requirement.name, *requirement.extras)) in seen:
        return
    seen.add(key)
    yield (distribution := metadata.distribution(requirement.name))
    for inner in map(Requirement, distribution.requires or ()):
        extras = ("", *requirement.extras)
        if not inner.marker or any(inner.marker.evaluate({"extra": extra}) for extra in extras):
            yield from needed_by(inner, seen)


def link(name, folder):
    """Make a distribution and its dependencies importable from `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    for distribution in needed_by(Requirement(name), set()):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(distribution.locate_file(top))


def run(*command, cwd, status=0, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def wheel(folder):
    # `build` makes the wheel from the source archive, so this checks both.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    return str(next(folder.glob("*.whl")))


def last_commit(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, last_commit])
def test_an_install_works_with_torch_alone(source, tmp_path):
    home, tools = tmp_path / "venv", tmp_path / "tools"
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    link("torch", packages)
    link("hatchling", tools)
    python = home / "bin/python"
    pip = (sys.executable, "-m", "pip", "--python", python, "install", "--no-cache-dir")
    offline = ("--no-index", "--no-build-isolation")
    run(*pip, *offline, source(tmp_path), cwd=tmp_path, PYTHONPATH=str(tools), PIP_FIND_LINKS="")

    assert (packages / "gradwire/py.typed").exists()
    assert (packages / "gradwire/watching/render/templates/page.html").exists()
    (installed,) = metadata.distributions(name="gradwire", path=[str(packages)])
    example = BLOCK.search(installed.read_text("METADATA"))  # which ends with the README
    assert example, "The README has no Python block"
    (tmp_path / "example.py").write_text(example[1], "utf-8")
    run(python, "example.py", cwd=tmp_path)
    if source is wheel:
        assert "0      Linear  1.00e+00" in run(python, "-c", WITHOUT_EXTRAS, cwd=tmp_path)
    else:
        watch = (home / "bin/gradwire", "watch", "--html", "report.html", "example.py")
        assert "[watch]" in run(*watch, cwd=tmp_path, status=2)

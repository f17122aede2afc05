"""The project as a user gets it. Its dependencies are borrowed from the environment that runs the tests."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
STREAM_DM = Path(sys.executable).with_name("stream-dm")
PACKAGED = ("pyproject.toml", "README.md", "stream_dm", "connectors", "examples")


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def built_wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    for name in PACKAGED:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    settings = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--message", "Copy"]):
        run("git", *settings, *command, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("package", [built_wheel, git_url])
def test_an_installed_copy_runs_the_demo_from_another_folder(tmp_path, package):
    source, environment, elsewhere = (tmp_path / name for name in ("source", "environment", "elsewhere"))
    source.mkdir()
    elsewhere.mkdir()
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    # A plain path entry does not run the .pth files behind it, so the editable checkout stays out of sight.
    (packages,) = environment.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile")
    run(python, "-m", "pip", "install", *options, package(source), cwd=elsewhere)

    where = "import stream_dm, stream_dm_connectors as c; print(stream_dm.__file__, c.__file__, sep='\\n')"
    found = run(python, "-c", where, cwd=elsewhere).stdout.splitlines()
    assert [Path(file).is_relative_to(packages) for file in found] == [True, True]
    alerts = run(environment / "bin" / "stream-dm", "demo", "fraud", cwd=elsewhere).stdout.splitlines()
    assert json.loads(alerts[0])["alert_name"] == "likely_fraud"


def test_a_second_process_compiles_nothing(tmp_path):
    cache = tmp_path / "cache"
    (tmp_path / "small.sql").write_text("""
        CREATE STREAM readings (value DOUBLE) FROM 'generate://sensors?rows=3';
        CREATE ALERT high AS SELECT value FROM readings;""")

    def kernels():
        return {file: file.stat().st_mtime_ns for file in cache.glob("kernels/*")}

    first = run(STREAM_DM, "run", "small.sql", cwd=tmp_path, STREAM_DM_CACHE=str(cache))
    compiled = kernels()
    second = run(STREAM_DM, "run", "small.sql", cwd=tmp_path, STREAM_DM_CACHE=str(cache))
    assert compiled and kernels() == compiled
    assert "Compiling" in first.stderr and "Compiling" not in second.stderr
    assert first.stdout == second.stdout


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.sql")), ids=lambda path: path.stem)
def test_check_imports_neither_numba_nor_the_web_framework(tmp_path, example):
    report = run(STREAM_DM, "check", example, cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1").stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "sqlglot" in imported
    assert not imported & {"numba", "fastapi", "uvicorn"}

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def checkout(tmp_path):
    """A directory with `.python-version`, and a `bin` whose `python3` has another version."""
    shutil.copy(ROOT / ".python-version", tmp_path)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "tr").symlink_to(shutil.which("tr"))
    for name in ("python3", "python3.14"):
        (tmp_path / "bin" / name).symlink_to(shutil.which("false"))
    return tmp_path


def run_script(checkout, *search_directories):
    search_path = ":".join(map(str, [checkout / "bin", *search_directories]))
    return subprocess.run(
        [ROOT / "scripts" / "ensure_venv.sh"],
        cwd=checkout,
        env={"PATH": search_path, "HOME": str(checkout)},
        capture_output=True,
        text=True,
    )


def test_ensure_venv_without_interpreter_prints_one_line_and_keeps_venv(checkout):
    (checkout / ".venv").mkdir()
    (checkout / ".venv" / "installed").touch()
    result = run_script(checkout)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "uv python install 3.14" in line
    assert (checkout / ".venv" / "installed").exists()


def test_ensure_venv_rebuilds_only_venv_of_other_version(checkout):
    python, marker = checkout / ".venv" / "bin" / "python", checkout / ".venv" / "installed"
    python.parent.mkdir(parents=True)
    python.symlink_to(shutil.which("false"))
    marker.touch()
    assert run_script(checkout, Path(sys.executable).parent).returncode == 0
    assert subprocess.check_output([python, "--version"], text=True).startswith("Python 3.14.")
    assert not marker.exists()

    marker.touch()
    assert run_script(checkout).returncode == 0
    assert marker.exists()

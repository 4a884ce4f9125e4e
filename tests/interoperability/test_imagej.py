import csv
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.prediction_helpers import BlobPredictor, run_job, write_blob_image

IMAGEJ_JAR = Path(os.environ.get("IMAGEJ_JAR", "/usr/share/java/ij.jar"))


@pytest.mark.skipif(
    not (IMAGEJ_JAR.is_file() and shutil.which("javac") and shutil.which("xvfb-run")),
    reason="requires ImageJ (libij-java, or set IMAGEJ_JAR), a JDK and xvfb-run",
)
def test_roi_manager_measures_segmented_object(predicted_images, tmp_path):
    # ImageJ opens a 16-bit color PNG with 8 bits.
    images = [image for image in predicted_images if image[0].name != "color_16_bit.png"]
    command = ["xvfb-run", "-a", "java", f"-Duser.home={tmp_path}", "-cp", IMAGEJ_JAR]
    command.append(Path(__file__).with_name("MeasureRois.java"))
    for path, output_directory, _ in images:
        command += [path, *output_directory.glob("imagej/*.zip")]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    for (path, _, value), row in zip(images, csv.reader(output.splitlines()), strict=True):
        assert row[0] in ("0000 no", "0000 épi"), path
        assert [float(row[1]), float(row[2])] == pytest.approx([value, 200], abs=1), path


def test_image_without_objects_has_no_archive(tmp_path):
    model, path = BlobPredictor(), write_blob_image(tmp_path / "a.png")
    run_job(model, path, tmp_path / "out", ["imagej"])
    assert (tmp_path / "out/imagej/a.zip").exists()
    for expected_done_count in (0, 1):
        report = run_job(model, path, tmp_path / "out", ["imagej"], min_score=1)
        assert report["already_done"] == expected_done_count
        assert not (tmp_path / "out/imagej/a.zip").exists()

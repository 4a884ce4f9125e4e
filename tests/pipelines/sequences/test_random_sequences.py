"""Random sequences of commands, file operations and kills neither lose nor double any result.

`KERAS_ESE_SEQUENCES` sets the number of sequences. The seed of each is its test id.
"""

import itertools
import os
import random
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from keras_ese.pipelines.indexing import add_to_index
from tests import prediction_helpers
from tests.pipelines.sequences import stored_state
from tests.pipelines.sequences.process_kills import run_until_killed
from tests.pipelines.sequences.reference_model import Image, apply_add, apply_predict
from tests.prediction_helpers import BlobPredictor, read_files, run_job

SEQUENCE_COUNT = int(os.environ.get("KERAS_ESE_SEQUENCES", 12))
STEP_COUNT = 14
KILL_PROBABILITY = 0.3
# Few names, so that a path is often reused for other content.
DIRECTORY_NAMES = ("p", "q", "r")
FILE_NAMES = ("a.tif", "b.tif", "c.tif")
OPERATION_WEIGHTS = {
    "predict": 7,
    "add_images": 4,
    "add_predictions": 3,
    "write_file": 3,
    "copy_file": 2,
    "move_file": 3,
    "delete_file": 1,
    "rename_directory": 2,
    "move_outputs": 1,
}


class Workspace:
    """Input files, an output directory and an index, with their states in the reference model."""

    def __init__(self, root, seed):
        self.rng = random.Random(seed)
        self.root, self.data_directory = root, root / "data"
        self.paths = {"output": root / "output", "index": root / "index"}
        self.model = BlobPredictor()
        self.model.info = replace(self.model.info, min_score=0.1)
        self.files = {}  # The content of each file, by path.
        self.contents, self.move_numbers = itertools.count(), itertools.count()
        self.predicted_images, self.predicted_directory = [], None
        self.index_states, self.max_shape_id = [[]], 0
        self.kill_count = 0

    def write_file(self):
        """Create a file, or modify an existing one."""
        self._write_content(self._choose_path(), next(self.contents))

    def copy_file(self):
        self._write_content(self._choose_path(), self.files[self._choose_file()])

    def move_file(self):
        source, target = self._choose_file(), self._choose_path()
        print(f"  {source} -> {target}")
        self.files[source.replace(target)] = self.files.pop(source)

    def delete_file(self):
        if len(self.files) > 1:
            path = self._choose_file()
            print(f"  {path}")
            path.unlink()
            del self.files[path]

    def rename_directory(self):
        source = self._choose_file().parent
        names = [*DIRECTORY_NAMES, f"renamed{next(self.move_numbers)}"]
        targets = [self.data_directory / name for name in names]
        target = source.rename(self.rng.choice([path for path in targets if not path.exists()]))
        print(f"  {source} -> {target}")
        self.files = {
            target / path.name if path.parent == source else path: content
            for path, content in self.files.items()
        }

    def move_outputs(self, name=None):
        """Rename the output directory or the index, or move it to another depth."""
        name = name or self.rng.choice(list(self.paths))
        if self.paths[name].exists():
            target = self.root / self.rng.choice(["", "archive"]) / f"{next(self.move_numbers)}"
            target.parent.mkdir(exist_ok=True)
            self.paths[name] = self.paths[name].rename(target)
            print(f"  {name} -> {target}")

    def predict(self):
        input_path, options = self._choose_arguments()
        overwrite = self.rng.random() < 0.2
        print(f"  overwrite={overwrite}")

        def run_command():
            directory = self.paths["output"]
            return run_job(self.model, input_path, directory, overwrite=overwrite, **options)

        files_before, snapshots, moves = read_files(self.paths["output"]), [], []

        def on_kill():
            snapshots.append(read_files(self.paths["output"]))
            if self._move_before_resume("output", input_path, [self.predicted_images]):
                moves.append(True)

        report = self._run_with_kills(run_command, on_kill)
        assert not report["failed"] and not report["not_replaced"]
        directory = self.predicted_directory = self.paths["output"]
        # A kill leaves each file either as it was, or complete. A move changes the paths in it.
        for snapshot in [] if moves else snapshots:
            for name, content in read_files(directory).items():
                assert snapshot.get(name) in (files_before.get(name), content)

        inputs = self._list_images(input_path, **options)
        directories = set(self.data_directory.iterdir())
        states = apply_predict(
            self.predicted_images, inputs, self.files, directories, input_path, overwrite
        )
        rows = stored_state.read_coco_rows(directory)
        self.predicted_images = select_matching_states(states, rows)[0]
        stored_state.assert_tables_match(directory, rows)

    def add_images(self):
        input_path, options = self._choose_arguments()
        list_inputs = partial(self._list_images, input_path, **options | {"pixel_size": None})
        model_options = {"model": prediction_helpers.__file__, "load_model": lambda _: self.model}
        self._add_to_index(input_path, list_inputs, **options, **model_options)

    def add_predictions(self):
        def list_inputs():
            # The COCO file has relative paths, which a move to another depth invalidates.
            for image in self.predicted_images:
                relative_path = os.path.relpath(image.path, self.predicted_directory)
                path = Path(os.path.normpath(self.paths["output"] / relative_path))
                yield image._replace(path=path, predicted_pixel_size=image.pixel_size or "none")

        if self.predicted_images:
            self._add_to_index(self.paths["output"], list_inputs, pixel_size=None)

    def _add_to_index(self, input_path, list_inputs, pixel_size, **options):
        def run_command():
            scale = {"pixel_size": pixel_size, "unit": "um" if pixel_size else None}
            return add_to_index(self.paths["index"], input_path, **scale, **options)

        on_kill = partial(self._move_before_resume, "index", input_path, self.index_states)
        assert not self._run_with_kills(run_command, on_kill)["failed"]
        inputs = list(list_inputs())
        rows, self.max_shape_id = stored_state.read_index_rows(
            self.paths["index"], self.max_shape_id
        )
        states = (
            state
            for previous_state in self.index_states
            for state in apply_add(previous_state, inputs, self.files, pixel_size)
        )
        self.index_states = select_matching_states(states, rows)

    def _run_with_kills(self, run_command, on_kill):
        """Start and kill a command zero or more times, and then run it to its end."""
        while self.rng.random() < KILL_PROBABILITY:
            is_killed = run_until_killed(run_command, self.rng)
            print(f"  is_killed={is_killed}")
            self.kill_count += is_killed
            on_kill()
        return run_command()

    def _move_before_resume(self, output_name, input_path, states):
        """Sometimes move the output or the inputs of a killed command, and return True if so."""
        if self.rng.random() < 0.5:
            return False
        # With an outdated record, the result would depend on how far the killed command got.
        is_current = all(image.file in self.files.items() for state in states for image in state)
        if input_path == self.data_directory and is_current:
            self.rename_directory()
        else:
            self.move_outputs(output_name)
        return True

    def _choose_arguments(self):
        path = self._choose_file()
        input_path = self.rng.choice([path, path.parent, path.parent, self.data_directory])
        options = {
            "page": self.rng.choice([None, None, None, 0, 1]),
            "channels": self.rng.choice([None, None, None, [0], [1]]),
            "pixel_size": self.rng.choice([None, None, 0.5, 2.0]),
        }
        print(f"  {input_path} {options}")
        return input_path, options

    def _list_images(self, input_path, page, channels, pixel_size):
        images = []
        for path, content in sorted(self.files.items()):
            if path.is_relative_to(input_path):
                page_count = stored_state.count_pages(content)
                pages = range(page_count) if page is None else [page]
                for index in pages if page_count > 1 else [None]:
                    images.append(Image(path, content, index, *channels or [None], pixel_size))
        return images

    def _choose_file(self):
        return self.rng.choice(sorted(self.files))

    def _choose_path(self):
        directory = self.data_directory / self.rng.choice(DIRECTORY_NAMES)
        directory.mkdir(parents=True, exist_ok=True)
        return directory / self.rng.choice(FILE_NAMES)

    def _write_content(self, path, content):
        print(f"  {path} = {content}")
        path.write_bytes(stored_state.encode_file(content))
        # Steps are faster than the clock of the file system, unlike the edits of a user.
        os.utime(path, (content, content))
        self.files[path] = content


def select_matching_states(states, rows):
    """Return the distinct `states` of the reference model that have `rows`, or fail."""
    states = list({tuple(sorted(state, key=repr)): None for state in states})
    matches = [state for state in states if stored_state.build_expected_rows(state) == rows]
    if not matches:
        expected_rows = min(
            map(stored_state.build_expected_rows, states), key=lambda other: (other - rows).total()
        )
        pytest.fail(f"Missing: {expected_rows - rows}\nUnexpected: {rows - expected_rows}")
    return matches


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
@pytest.mark.parametrize("seed", range(SEQUENCE_COUNT))
def test_random_sequence_stores_results_of_reference_model(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workspace = Workspace(tmp_path, seed)
    operations = workspace.rng.choices(
        list(OPERATION_WEIGHTS), list(OPERATION_WEIGHTS.values()), k=STEP_COUNT
    )
    for operation in ["write_file"] * 3 + operations:
        print(operation)  # pytest shows the steps of a sequence that fails.
        getattr(workspace, operation)()
    print(f"kill_count={workspace.kill_count}")

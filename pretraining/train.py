"""Train the students on labelled shards for a fixed time, with JAX on one GPU."""

import argparse
import itertools
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pretraining.network import Weights
from pretraining.settings import STUDENTS
from pretraining.shards import decode_images
from pretraining.student import Batch, Student
from pretraining.targets import augment_sample
from pretraining.teacher import compute_teacher_features, load_teacher

_PEAK_LEARNING_RATE, _WARMUP_STEPS, _DECAY_FRACTION = 4e-3, 200, 0.7
_PREFETCH_COUNT, _LOG_INTERVAL = 4, 500


def read_rows(shard_paths: list[Path], batch_size: int) -> Iterator[list[Array]]:
    """Yield random images, aspect ratios, outlines and labels on the device, without end."""

    def read_shard(path: Path) -> list[np.ndarray]:
        with np.load(path) as shard:
            outlines = np.load(path.with_suffix(".npy"))
            return [decode_images(path), shard["aspect_ratios"], outlines, shard["labels"]]

    def load_rows(step: int) -> list[Array]:
        rng = np.random.default_rng(step)
        rows = rng.integers(shard_ends[-1], size=batch_size)
        indices = np.searchsorted(shard_ends, rows, "right")
        # Each row is addressed from the end of its shard, with a negative index.
        pairs = list(zip(indices, rows - shard_ends[indices], strict=True))
        return [
            jax.device_put(np.stack([column[index][row] for index, row in pairs]))
            for column in columns
        ]

    with ThreadPoolExecutor() as executor:
        columns = list(zip(*executor.map(read_shard, shard_paths), strict=True))
        shard_ends = np.cumsum([len(images) for images in columns[0]])
        futures = deque(executor.submit(load_rows, step) for step in range(_PREFETCH_COUNT))
        for step in itertools.count(_PREFETCH_COUNT):
            futures.append(executor.submit(load_rows, step))
            yield futures.popleft().result()


@jax.jit
def make_batch(
    teacher: Weights, rows: list[Array], step: int, mean: Array, deviation: Array
) -> Batch:
    """Augment `rows`, and standardize the teacher's features by `mean` and `deviation`."""
    augment_key, loss_key = jax.random.split(jax.random.key(step))
    images, targets = jax.vmap(augment_sample)(jax.random.split(augment_key, len(rows[0])), *rows)
    features = jnp.clip((compute_teacher_features(teacher, images) - mean) / deviation, -5, 5)
    return Batch(images, targets, features.astype(jnp.bfloat16), loss_key)


def generate_batches(teacher: Weights, rows: Iterator[list[Array]]) -> Iterator[Batch]:
    """Yield batches whose teacher features have zero mean at each position, and unit variance."""
    shape = jax.eval_shape(compute_teacher_features, teacher, next(rows)[0][:1] / 255).shape[1:]
    # A deviation of 4 keeps the raw features inside the range that `make_batch` clips to.
    mean, deviation = jnp.zeros(shape, jnp.float32), jnp.full(shape[-1], 4, jnp.float32)
    batches = [make_batch(teacher, next(rows), step, mean, deviation) for step in range(8)]
    sample = jnp.vstack([batch.teacher_features for batch in batches]) * deviation
    # The mean of each position removes the teacher's position embedding from the targets.
    mean = sample.mean(axis=0)
    deviation = (sample - mean).std(axis=(0, 1, 2))
    del batches, sample
    for step, batch_rows in enumerate(rows):
        yield make_batch(teacher, batch_rows, step, mean, deviation)


def train_students(
    input_directory: Path,
    output_directory: Path,
    shard_paths: list[Path],
    seconds: float,
    batch_size: int,
) -> None:
    """Train for `seconds`, start-up included, and write each student's weights."""
    end_time = time.monotonic() + seconds
    teacher = load_teacher(input_directory / "teacher.safetensors")
    students = [Student(input_directory, name) for name in STUDENTS]
    batches = generate_batches(teacher, read_rows(shard_paths, batch_size))
    first_batch = next(batches)
    with ThreadPoolExecutor() as executor:  # The first step compiles, so it runs in parallel.
        list(executor.map(lambda student: student.train_step(first_batch, 0), students))
    output_directory.mkdir(parents=True, exist_ok=True)
    duration = end_time - time.monotonic()
    if duration <= 0:
        raise ValueError(f"seconds={seconds} elapsed during loading and compilation.")
    for step, batch in enumerate(batches):
        remaining_seconds = max(end_time - time.monotonic(), 0)
        decay = remaining_seconds / duration / _DECAY_FRACTION
        for student in students:
            if step % STUDENTS[student.name].update_interval == 0:
                student.train_step(batch, _PEAK_LEARNING_RATE * min(step / _WARMUP_STEPS, 1, decay))
        if step % 10 == 0:  # Bounds the queue of asynchronous steps.
            jax.block_until_ready(students[0].losses)
        if step % _LOG_INTERVAL == 0 or not remaining_seconds:
            for student in students:
                losses = {name: round(float(value), 3) for name, value in student.losses.items()}
                print(f"step {step}, {remaining_seconds:.0f} s left, {student.name}: {losses}")
                student.save_weights(output_directory)
        if not remaining_seconds:
            return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("shard_paths", type=Path, nargs="+")
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--batch-size", type=int, default=256)
    train_students(**vars(parser.parse_args()))

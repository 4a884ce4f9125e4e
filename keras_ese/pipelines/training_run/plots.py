"""The plots in a run directory."""

from pathlib import Path

from matplotlib.figure import Figure

from keras_ese.data import Dataset
from keras_ese.imaging.figures import save_titled_images
from keras_ese.pipelines.training_run.run_directory import History
from keras_ese.segmenter import Segmenter

_MAX_PLOTTED_SAMPLES = 6
_METRIC_LABELS = {"val_mask_ap50": "IoU .5", "val_mask_ap": "IoU .50 to .95"}


def save_training_curves(history: History, path: Path) -> None:
    """Plot the training loss and the validation mask AP against the step, and save the figure."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loss_axes, metric_axes = figure.subplots(1, 2, sharex=True)
    loss_axes.plot([row["step"] for row in history.rows], [row["loss"] for row in history.rows])
    loss_axes.set(title="Training loss", xlabel="step", yscale="log")
    validation_steps = [row["step"] for row in history.validation_rows]
    for metric, label in _METRIC_LABELS.items():
        values = [row[metric] for row in history.validation_rows]
        metric_axes.plot(validation_steps, values, "o-", label=label)
    is_held_out = "val_on_training_images" not in history.best_row
    title = "Validation mask AP" if is_held_out else "Mask AP on training images"
    metric_axes.set(title=title, xlabel="step", ylim=(0, 1))
    metric_axes.legend()
    figure.savefig(path)


def save_sample_predictions(model: Segmenter, dataset: Dataset, path: Path) -> None:
    """Draw the predictions of `model` on evenly spaced images of `dataset`, and save the grid."""
    stride = max(1, len(dataset) // _MAX_PLOTTED_SAMPLES)
    titled_images = [
        (
            Path(sample.path).name,
            model.segment(
                sample.path if sample.content is None else sample.content,
                page=sample.page,
                channels=sample.channels,
            ).plot(),
        )
        for sample in dataset[::stride][:_MAX_PLOTTED_SAMPLES]
    ]
    save_titled_images(titled_images, path)

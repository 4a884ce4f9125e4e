"""What an output directory and an index must contain after a command, computed without any I/O.

Identical files are interchangeable, so each function yields every state that the manual allows.
"""

import itertools
from pathlib import Path
from typing import NamedTuple


class Image(NamedTuple):
    """The stored results for one page and channel selection of a file.

    Attributes:
        path: The last known location of the file.
        content: The number from which the pixels of the file are generated.
        page: The page of a stack.
        channel: The selected channel.
        pixel_size: The pixel size, if there is one.
        predicted_pixel_size: In an index, the pixel size of the last prediction that was added.
        has_new_ids: In an index, whether the last command inserted the shapes.
    """

    path: Path
    content: int
    page: int | None = None
    channel: int | None = None
    pixel_size: float | None = None
    predicted_pixel_size: float | None = None
    has_new_ids: bool = False

    @property
    def file(self):
        return self.path, self.content

    @property
    def selection(self):
        return self.page, self.channel

    @property
    def identity(self):
        return self.content, self.selection


def list_pairings(first_items, second_items, is_compatible):
    """List the largest one-to-one mappings between compatible items, as dictionaries."""
    pairings = [{}]
    for first in first_items:
        pairings += [
            pairing | {first: second}
            for pairing in pairings
            for second in second_items
            if second not in pairing.values() and is_compatible(first, second)
        ]
    max_size = max(map(len, pairings))
    return [pairing for pairing in pairings if len(pairing) == max_size]


def apply_predict(stored_images, inputs, files, directories, input_path, overwrite):
    """Yield each allowed list of the images in an output directory after `predict`.

    Args:
        stored_images: The list before the command.
        inputs: The images that the command selects.
        files: The content of each existing file, by path.
        directories: The existing directories.
        input_path: The argument of the command.
        overwrite: The option of the command.
    """
    input_files = {image.file for image in inputs}
    input_paths = {image.path for image in inputs}
    stored_files = {image.file for image in stored_images}
    missing_files = stored_files - set(files.items())
    for moves in list_pairings(
        missing_files, input_files - stored_files, lambda old, new: old[1] == new[1]
    ):
        # A file that was edited or deleted in a renamed directory may be assumed to be in it.
        choices = {
            (path, content): {path}
            | {
                new_path.parent / path.name
                for (old_path, _), (new_path, _) in moves.items()
                if old_path.parent == path.parent and path.parent not in directories
            }
            for path, content in missing_files
        } | {old: {new_path} for old, (new_path, _) in moves.items()}
        for paths in itertools.product(*choices.values()):
            new_paths = dict(zip(choices, paths, strict=True))
            images = {}
            for image in stored_images:
                image = image._replace(path=new_paths.get(image.file, image.path))
                is_replaced = image.path in input_paths and image.file not in input_files
                is_deleted = image.path not in files and (
                    image.path.parent in directories or input_path in image.path.parents
                )
                if not is_replaced and not (overwrite and is_deleted):
                    images[image.path, image.selection] = image
            images |= {(image.path, image.selection): image for image in inputs}
            yield list(images.values())


def apply_add(stored_images, inputs, files, pixel_size):
    """Yield each allowed list of the sources in an index after `index add`.

    Args:
        stored_images: The list before the command.
        inputs: The images that the command selects, or those of an output directory.
        files: The content of each existing file, by path.
        pixel_size: The option of the command.
    """
    stored_images = [image._replace(has_new_ids=False) for image in stored_images]

    def file_exists(image):
        return files.get(image.path) == image.content

    def is_unchanged(image, stored):
        return file_exists(image) and (image.path, image.identity) == (stored.path, stored.identity)

    def is_moved(image, stored):
        is_copy = file_exists(image) and file_exists(stored)
        return image.identity == stored.identity and not is_copy

    def is_edited(image, stored):
        is_same_path = (image.path, image.selection) == (stored.path, stored.selection)
        return is_same_path and not file_exists(stored)

    def extend_pairing(pairing, rule):
        rows = [row for row in range(len(stored_images)) if row not in pairing.values()]
        images = [image for image in inputs if image not in pairing]
        extensions = list_pairings(images, rows, lambda image, row: rule(image, stored_images[row]))
        return [pairing | extension for extension in extensions]

    pairings = [{}]
    for rule in (is_unchanged, is_moved, is_edited):
        pairings = [extended for pairing in pairings for extended in extend_pairing(pairing, rule)]
    for pairing in pairings:
        images = [image for row, image in enumerate(stored_images) if row not in pairing.values()]
        for image in inputs:
            stored = stored_images[pairing[image]] if image in pairing else None
            images.append(_merge_source(image, stored, pixel_size, file_exists(image)))
        yield images


def _merge_source(image, stored, pixel_size, file_exists):
    """Return the source for the input `image`, given the `stored` source that it matches."""
    pixel_size_before = stored and stored.pixel_size
    if stored is None or stored.content != image.content:
        pixel_size = pixel_size or image.pixel_size or pixel_size_before
        return image._replace(pixel_size=pixel_size, has_new_ids=True)
    # A prediction that was already added does not undo a later `pixel_size`.
    predicted_pixel_size = image.predicted_pixel_size or stored.predicted_pixel_size
    if predicted_pixel_size != stored.predicted_pixel_size:
        pixel_size = pixel_size or image.pixel_size
    return stored._replace(
        path=image.path if file_exists else stored.path,
        pixel_size=pixel_size or pixel_size_before,
        predicted_pixel_size=predicted_pixel_size,
    )

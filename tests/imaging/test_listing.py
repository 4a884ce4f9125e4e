import pytest

from keras_ese.errors import ImageError
from keras_ese.imaging.listing import find_images, is_unsupported_image_filename


def test_find_images_skips_hidden_files_duplicates_and_symlink_cycles(tmp_path):
    expected = [tmp_path / "b c.JPG", tmp_path / "é" / "a.TIF"]
    ignored_names = ["._b c.JPG", "notes.txt", "__MACOSX/a.png", ".cache/a.png"]
    for path in [*expected, *(tmp_path / name for name in ignored_names)]:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    (tmp_path / "é" / "loop").symlink_to(tmp_path)
    assert find_images([tmp_path, expected[0]]) == expected


def test_find_images_rejects_missing_path(tmp_path):
    with pytest.raises(ImageError, match="no such file"):
        find_images([tmp_path / "missing"])


def test_is_unsupported_image_filename_matches_only_unreadable_images():
    names = ["a.CR2", "b.nii.gz", "c.oib", "d.jpg", "e.heic", "notes.txt", "f.tar.gz"]
    assert list(filter(is_unsupported_image_filename, names)) == names[:3]

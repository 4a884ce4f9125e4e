from dataclasses import dataclass, replace

import keras_ese
from keras_ese import loading
from keras_ese.inference.model_info import ModelInfo
from tests.prediction_helpers import BlobPredictor


@dataclass(frozen=True)
class ExtendedModelInfo(ModelInfo):
    field_of_later_release: int = 0


def test_fingerprint_depends_only_on_model_content_and_options(tmp_path, monkeypatch):
    def compute_fingerprint(name, content, *options):
        (tmp_path / name).write_bytes(content)
        return loading.compute_fingerprint(str(tmp_path / name), model, *options)

    model = BlobPredictor()
    fingerprint = compute_fingerprint("a.keras", b"weights")
    for module in (keras_ese, loading):
        monkeypatch.setattr(module, "__version__", "9.0.0", raising=False)
    model.info = ExtendedModelInfo(**vars(model.info))
    assert compute_fingerprint("b.keras", b"weights") == fingerprint
    assert compute_fingerprint("a.keras", b"other weights") != fingerprint
    assert compute_fingerprint("a.keras", b"weights", 0.5) != fingerprint
    model.info = replace(model.info, min_score=0.1)
    assert compute_fingerprint("a.keras", b"weights") != fingerprint

"""Instance segmentation at the price of detection, and search by shape.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that importing the
package never imports TensorFlow.
"""

import os as _os

import lazy_loader

# These libraries send usage data by default, and read their variable once, when they are imported.
_os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

from .data import Dataset as Dataset
from .data.synthetic import draw_scenes as draw_scenes
from .errors import EseError as EseError
from .evaluation.dataset_check import check as check
from .evaluation.evaluator import evaluate as evaluate
from .loading import load as load
from .pipelines.evaluation import evaluate_model as evaluate_model
from .pipelines.indexing import add_to_index as add_to_index
from .pipelines.outlining.runner import outline_boxes as outline_boxes
from .pipelines.prediction.runner import predict as predict
from .pipelines.training_run.api import train as train
from .results.instances import Instances as Instances
from .segmenter import Segmenter as Segmenter
from .server.lifecycle import serve as serve
from .shapes.codec import Codec as Codec
from .training.validation import MaskAP as MaskAP

__version__: str

"""The VLM, the VQ tokenizer and the masked language model: build, loss, save, load."""

from .base import pin_revisions
from .loading import enable_recomputation, from_pretrained
from .mlm.build import build_image_bert, load_mlm, load_text_tokenizer
from .mlm.settings import MLMConfig, MLMLoss
from .mlm.task import MLMTask
from .pictures import draw_sheet
from .task import EDITABLE, ModelError, Task, Term, frozen, shown
from .tokenizer.architectures import ARCHITECTURES
from .tokenizer.metrics import FrechetDistances
from .tokenizer.network import Reconstruction, VisualTokenizer
from .tokenizer.quantizers import QUANTIZERS, Quantizer
from .tokenizer.settings import TokenizerConfig, TokenizerLoss, TokenizerMetrics
from .tokenizer.storage import load_visual_tokenizer
from .tokenizer.task import TokenizerTask
from .vlm.build import load_processor, load_vlm
from .vlm.families import FAMILIES, Family
from .vlm.objectives import OBJECTIVES
from .vlm.objectives.base import Objective
from .vlm.objectives.rewards import REWARDS
from .vlm.scores import SCORES, check_score_names
from .vlm.scores.settings import VLMMetrics
from .vlm.settings import VLMConfig, VLMLoss
from .vlm.task import VLMTask

__all__ = [
    "ARCHITECTURES",
    "EDITABLE",
    "FAMILIES",
    "OBJECTIVES",
    "QUANTIZERS",
    "REWARDS",
    "SCORES",
    "Family",
    "FrechetDistances",
    "MLMConfig",
    "MLMLoss",
    "MLMTask",
    "ModelError",
    "Objective",
    "Quantizer",
    "Reconstruction",
    "Task",
    "Term",
    "TokenizerConfig",
    "TokenizerLoss",
    "TokenizerMetrics",
    "TokenizerTask",
    "VLMConfig",
    "VLMLoss",
    "VLMMetrics",
    "VLMTask",
    "VisualTokenizer",
    "build_image_bert",
    "check_score_names",
    "draw_sheet",
    "enable_recomputation",
    "from_pretrained",
    "frozen",
    "load_mlm",
    "load_processor",
    "load_text_tokenizer",
    "load_visual_tokenizer",
    "load_vlm",
    "pin_revisions",
    "shown",
]

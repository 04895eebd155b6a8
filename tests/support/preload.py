"""What the fork server imports."""

import matplotlib.backends.backend_agg
import matplotlib.figure  # noqa: F401
import peft  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp  # noqa: F401
from transformers import AutoProcessor, BertForMaskedLM, Qwen3VLForConditionalGeneration, Qwen3VLProcessor, ResNetModel  # noqa: F401

import tests.support.jobs  # noqa: F401
import train_mlm  # noqa: F401
import train_tokenizer  # noqa: F401
import train_vlm  # noqa: F401

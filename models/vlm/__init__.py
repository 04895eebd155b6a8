"""Vision-language models: stock transformers classes, run on flat rows with a loss on the targets alone."""

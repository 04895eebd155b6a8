# Plain BERT on any source with text. The export is a stock BertForMaskedLM.
task: mlm
model: {text: google-bert/bert-base-uncased, vision: null}
data:
  train: [{path: datasets/text/corpus.jsonl, holdout: 0.01}]
  max_length: 128
  group_by_length: 32
train: {steps: 10000, global_batch_size: 256, micro_batch_size: 32}
optimizer: {lr: 5.0e-5, weight_decay: 0.01, warmup_steps: 500, schedule: linear}
eval: {max_samples: 5000}

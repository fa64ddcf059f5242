description: A tiny BERT learns to fill in masked words with the Hugging Face Trainer, on the CPU, downloading nothing
code: ../../examples/bert_mlm
data:
  text: ../../examples/bert_mlm/sentences.txt
params:
  steps: {default: 300, minimum: 1, description: Optimizer steps}
  learning_rate: {default: 0.003, minimum: 0, description: Peak step size of AdamW}
resources: {processes_per_node: 2}
command: >-
  python train.py --text {{ data.text }} --output {{ output_dir }}
  --steps {{ params.steps }} --learning-rate {{ params.learning_rate }}
  {% if resume_from %}--resume {{ resume_from }}{% endif %}
checkpoints: auto
metrics:
  loss: {pattern: 'step (?P<step>\d+) loss (\S+)', goal: min}

description: Handwritten digits from the raw file to a promoted model, with preprocessing, evaluation and a sweep
code: ../../examples/digits_tuning
data:
  digits: ../../examples/data/digits.csv
params:
  steps: {default: 3000, minimum: 1, description: Optimizer steps}
  learning_rate: {default: 0.02, minimum: 0, description: Peak step size of SGD}
  channels: {default: 16, minimum: 1, description: Channels of each convolution}
  trials: {default: 12, minimum: 1, description: How many trials a sweep runs}

preprocess:
  splits:
    command: python prepare.py {{ data.digits }} {{ output_dir }}

command: >-
  python train.py --data {{ data.splits }} --output {{ output_dir }} --steps {{ params.steps }}
  --learning-rate {{ params.learning_rate }} --channels {{ params.channels }}
  {% if resume_from %}--resume {{ resume_from }}{% endif %}
checkpoints: auto
metrics:
  loss: {pattern: 'step (?P<step>\d+) validation loss (\S+)', goal: min}

evaluate:
  command: python evaluate.py {{ checkpoint }} {{ data.splits }}/held_out.npz
  metrics:
    accuracy: {pattern: 'accuracy (\S+)', goal: max}
promote: {metric: accuracy, threshold: 0.95}

sweep:
  params:
    learning_rate: {minimum: 1e-4, maximum: 1, log: true}
    channels: [4, 8, 16]
  metric: accuracy
  trials: "{{ params.trials }}"
  parallel: 2
  prune: true

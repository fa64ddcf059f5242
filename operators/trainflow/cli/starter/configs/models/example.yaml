# This file becomes the Airflow DAG `example`. Try: trainflow run example -p steps=500
description: Fits a line to noisy points, in plain Python
code: ../../example
data:
  points: ../../data/points.csv
params:
  steps: {default: 200, minimum: 1, description: Steps of gradient descent}
  learning_rate: {default: 0.05, minimum: 0}
command: >-
  python3 train.py --data {{ data.points }} --output {{ output_dir }}
  --steps {{ params.steps }} --learning-rate {{ params.learning_rate }}
  {% if resume_from %}--resume {{ resume_from }}{% endif %}
# For PyTorch, Hugging Face, DeepSpeed, TensorFlow and others, `checkpoints: auto` is enough.
checkpoints: {pattern: "step-{step}", complete_when: DONE}
metrics:
  loss: {pattern: 'step (?P<step>\d+) loss (\S+)', goal: min}
promote: {metric: loss}

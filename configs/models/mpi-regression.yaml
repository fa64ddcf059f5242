description: Softmax regression on handwritten digits with NumPy and mpi4py. Needs mpirun.
code: ../../examples/mpi_regression
data:
  digits: ../../examples/data/digits.csv
params:
  steps: {default: 300, minimum: 1, description: Steps of gradient descent}
  learning_rate: {default: 1.0, minimum: 0}
resources: {processes_per_node: 2}
launcher: mpi
command: >-
  python train.py --data {{ data.digits }} --output {{ output_dir }}
  --steps {{ params.steps }} --learning-rate {{ params.learning_rate }}
  {% if resume_from %}--resume {{ resume_from }}{% endif %}
checkpoints: auto
metrics:
  accuracy: {pattern: 'step (?P<step>\d+) .* accuracy (\S+)', goal: max}

# What the models share that each show one framework under its launcher.
code: ../../examples/launchers
data:
  digits: ../../examples/data/digits.csv
params:
  steps: {default: 50, minimum: 10}
metrics:
  loss: {pattern: 'step (?P<step>\d+) loss (\S+)', goal: min}

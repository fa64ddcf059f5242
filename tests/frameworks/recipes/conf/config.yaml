defaults:
  - optimizer: sgd
  - _self_
trainer:
  steps: 1
  milestones: []

# What the MindSpore models for Ascend devices share.
cluster: lab
params:
  code: {description: The absolute path of the folder with your training script}
  dataset: {description: The absolute path of your dataset on the Ascend hosts}
  rank_table: {description: The absolute path of your HCCL rank table}
code: "{{ params.code }}"
data:
  dataset: {source: "{{ params.dataset }}", in_place: true}
resources: {accelerators: "npu:8"}
launcher: {type: ascend, rank_table: "{{ params.rank_table }}"}
checkpoints: mindspore
recovery: {restarts: 0} # These scripts count epochs from zero again. Go on with -p start_from=latest.

extends: _ascend.yaml
description: MindSpore ResNet-101 on eight Ascend devices. Needs your hosts, code, dataset and rank table.
params:
  pretrained: {default: "", description: "A checkpoint file on the Ascend hosts to start from, if any"}
data:
  pretrained: {source: "{{ params.pretrained }}", in_place: true, optional: "{{ not params.pretrained }}"}
launcher: {rank_dir: "train_parallel{rank}"}
command: >-
  python train.py --do_train=True --run_distribute=True
  --device_num={{ world_size }} --dataset_path={{ data.dataset }}
  {% if start_from or data.pretrained %}--pre_trained={{ start_from or data.pretrained }}{% endif %}

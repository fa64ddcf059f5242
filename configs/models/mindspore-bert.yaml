extends: _ascend.yaml
description: >-
  MindSpore BERT pre-training, one pinned rank for each Ascend device; processes_per_node sets how many.
  Needs your hosts, code, dataset and rank table.
params:
  schema: {default: "", description: "The dataset's schema file on the Ascend hosts, if it has one"}
  epochs: {default: 40, minimum: 1}
  cores_per_rank: {default: 12, minimum: 1}
data:
  schema: {source: "{{ params.schema }}", in_place: true, optional: "{{ not params.schema }}"}
resources: {cpus_per_process: "{{ params.cores_per_rank }}", bind_cpus: true}
launcher: {rank_dir: "LOG{rank}"}
env: {DEPLOY_MODE: 0, GE_USE_STATIC_MEMORY: 1}
command: >-
  python run_pretrain.py --distribute=true --device_id="$DEVICE_ID" --device_num={{ world_size }}
  --data_dir={{ data.dataset }} --schema_dir={{ data.schema }} --do_shuffle=true --epoch_size={{ params.epochs }}
  {% for feature in ["task_sink", "loop_sink", "data_sink", "mem_reuse", "lossscale", "save_ckpt"]
  %}--enable_{{ feature }}=true {% endfor %}--data_sink_steps=1
  --checkpoint_path={{ start_from }} --save_checkpoint_steps=10000 --save_checkpoint_num=1

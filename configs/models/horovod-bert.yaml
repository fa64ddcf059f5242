description: Horovod BERT pre-training on DCUs under Slurm. Needs your cluster, code, TFRecord shards and initial model.
cluster: hpc
params:
  code: {description: The absolute path of the folder with your run_pretraining_hvd.py}
  dataset: {description: The absolute path of the folder on the cluster with your *.tfrecord shards}
  pretrained: {description: The absolute path of the folder on the cluster with bert_config.json and bert_model.ckpt}
  steps: {default: 2000000, minimum: 1}
  learning_rate: {default: 2e-5, minimum: 0}
code: "{{ params.code }}"
data:
  shards: {source: "{{ params.dataset }}", in_place: true, include: "*.tfrecord"}
  config: {source: "{{ params.pretrained }}/bert_config.json", in_place: true}
  weights: {source: "{{ params.pretrained }}", in_place: true, include: "bert_model.ckpt.*"}
resources: {processes_per_node: 4, cpus_per_process: 8, accelerators: "dcu:4"}
slurm: {partition: normal, exclusive: true}
launcher:
  type: mpi
  args: [--bind-to, none, -mca, pml, ucx, -mca, coll_hcoll_enable, 0,
         -x, LD_LIBRARY_PATH, -x, "UCX_TLS=sm,rc,rocm_cpy,rocm_gdr,rocm_ipc"]
setup: export MIOPEN_USER_DB_PATH="/tmp/tensorflow-miopen-$USER-2.8"
env: {MIOPEN_DEBUG_DISABLE_FIND_DB: 1, HOROVOD_HIERARCHICAL_ALLREDUCE: 1}
# After a relaunch, TensorFlow's estimator goes on from the newest checkpoint in output_dir.
command: >-
  python run_pretraining_hvd.py --input_file {{ data.shards.files | join(",") }}
  --bert_config_file {{ data.config }} --init_checkpoint {{ start_from or data.weights ~ "/bert_model.ckpt" }}
  --output_dir {{ output_dir }} --save_checkpoints_steps 1000 --do_eval True --max_seq_length 512
  --train_batch_size 8 --learning_rate {{ params.learning_rate }} --num_train_steps {{ params.steps }}
checkpoints: {format: tensorflow, keep: 3, collect_every: 6h}
outputs: [eval_results.txt]
metrics:
  loss: {pattern: '\bloss = ([^\s,]+)', goal: min}

description: OneFlow ResNet-50 on Kubernetes. Needs your cluster, your image, and your code and dataset on NFS.
cluster: k8s
params:
  image: {description: "An image with OneFlow, jq, sshd, bash and Python 3.8 or later"}
  nfs_server: {description: The address of your NFS server}
  code_export: {description: The NFS path that holds Classification/cnns}
  dataset_export: {description: The NFS path that holds the OFRecord folders train and validation}
  node: {description: The Kubernetes node to train on}
  isolation: {default: prod-isolate-1, description: The value of that node's platform/node-isolate taint}
  gpus: {default: 2, minimum: 1, description: GPUs in each pod}
  epochs: {default: 1, minimum: 1}
  learning_rate: {default: 0.256, minimum: 0}
image: "{{ params.image }}"
data:
  train: {source: /dataset/train, in_place: true, include: "part-*"}
  validation: {source: /dataset/validation, in_place: true, include: "part-*"}
workdir: /workspace/Classification/cnns
env: {ENABLE_USER_OP: True, ONEFLOW_DEBUG_MODE: "", NCCL_DEBUG: INFO}
setup: jq --version # Without it, --node_ips would be empty.
command: &train >-
  python3 of_cnn_train_val.py --model=resnet50 --model_update=momentum --loss_print_every_n_iter=1
  --train_data_dir={{ data.train }} --train_data_part_num={{ data.train.files | length }}
  --val_data_dir={{ data.validation }} --val_data_part_num={{ data.validation.files | length }}
  --num_nodes="$NODE_NUM" --node_ips="$(jq -r 'map(.ip) | join(",")' /home/hostfile.json)"
  --gpu_num_per_node={{ params.gpus }} --batch_size_per_device=64 --val_batch_size_per_device=64
  --num_epoch={{ params.epochs }} --learning_rate={{ params.learning_rate }} --model_save_dir={{ output_dir }}
  {% if start_from %}--model_load_dir={{ start_from }}{% endif %}
resources: {nodes: 3, accelerators: "gpu:{{ params.gpus }}", cpus_per_process: 2, memory: 16Gi}
launcher:
  type: nodes
  hostfile_path: /home/hostfile.json
  ssh: true
  worker_command: *train
  worker_resources: {accelerators: "gpu:{{ params.gpus }}", cpus_per_process: 2, memory: 16Gi}
  stop_workers: true # The job ends with the master.
checkpoints: {format: oneflow, keep: 2}
recovery: {restarts: 0} # The script counts epochs from zero again. Go on with -p start_from=latest.
kubernetes:
  node_selector: {kubernetes.io/hostname: "{{ params.node }}"}
  tolerations: [{key: platform/node-isolate, value: "{{ params.isolation }}", effect: NoSchedule}]
  volumes:
    - {name: dataset, nfs: {server: "{{ params.nfs_server }}", path: "{{ params.dataset_export }}"}}
    - {name: code, nfs: {server: "{{ params.nfs_server }}", path: "{{ params.code_export }}"}}
  volume_mounts: [{name: dataset, mountPath: /dataset, readOnly: true}, {name: code, mountPath: /workspace}]
  pod_template: {containers: [{securityContext: {capabilities: {add: [IPC_LOCK]}}}]}

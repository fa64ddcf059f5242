description: An FfDL TensorFlow learner on Kubernetes. Needs your cluster, image and code, and MNIST on a host mount.
cluster: k8s
params:
  image: {description: "An image with TensorFlow, bash and Python 3.8 or later"}
  code: {description: The absolute path of the folder with your convolutional_network.py}
  dataset: {description: The folder on every Kubernetes node that holds the four MNIST files}
  iterations: {default: 2000, minimum: 1}
  learning_rate: {default: 0.001, minimum: 0}
image: "{{ params.image }}"
code: {path: "{{ params.code }}", archive_in_output: true}
data:
  mnist: {source: /data, in_place: true, include: "*-ubyte.gz"}
resources: {cpus_per_process: 0.25, memory: 1Gi}
launcher: nodes
env:
  DATA_DIR: "{{ data.mnist }}"
  RESULT_DIR: "{{ output_dir }}"
  CHECKPOINT_DIR: "{{ output_dir }}/checkpoints"
  JOB_STATE_DIR: "{{ output_dir }}/job"
  LOG_DIR: "{{ output_dir }}/job/logs"
  TRAINING_ID: "{{ run.id }}"
  NUM_LEARNERS: "{{ nodes }}"
  GPU_COUNT: 0
setup:
  - export MODEL_DIR="$PWD" LEARNER_ID=$((TRAINFLOW_NODE_RANK + 1))
  - mkdir -p "$CHECKPOINT_DIR" "$LOG_DIR"
command: >-
  python3 convolutional_network.py --learningRate {{ params.learning_rate }} --trainingIters {{ params.iterations }}
  --trainImagesFile "$DATA_DIR/train-images-idx3-ubyte.gz" --trainLabelsFile "$DATA_DIR/train-labels-idx1-ubyte.gz"
  --testImagesFile "$DATA_DIR/t10k-images-idx3-ubyte.gz" --testLabelsFile "$DATA_DIR/t10k-labels-idx1-ubyte.gz"
outputs: ["*"] # As under FfDL, all that the learner leaves in RESULT_DIR is kept.
kubernetes:
  volumes: [{name: dataset, hostPath: {path: "{{ params.dataset }}", type: Directory}}]
  volume_mounts: [{name: dataset, mountPath: /data, readOnly: true}]

# What each rank of the five workloads must get. Both the originals and our model files are held to this.
# A {name} is filled in by the test. Options may come in any order.
mindspore-resnet101:
  program: train.py
  directory: train_parallel{rank}
  options: {do_train: "True", run_distribute: "True", device_num: "8", dataset_path: "{dataset}"}
  environment:
    DEVICE_ID: "{rank}"
    RANK_ID: "{rank}"
    DEVICE_NUM: "8"
    RANK_SIZE: "8"
    RANK_TABLE_FILE: "{table}"
    MINDSPORE_HCCL_CONFIG_PATH: "{table}"

mindspore-bert:
  program: run_pretrain.py
  directory: LOG{rank}
  options:
    checkpoint_path: ""
    data_dir: "{dataset}"
    data_sink_steps: "1"
    device_id: "{rank}"
    device_num: "{ranks}"
    distribute: "true"
    do_shuffle: "true"
    enable_data_sink: "true"
    enable_loop_sink: "true"
    enable_lossscale: "true"
    enable_mem_reuse: "true"
    enable_save_ckpt: "true"
    enable_task_sink: "true"
    epoch_size: "40"
    save_checkpoint_num: "1"
    save_checkpoint_steps: "10000"
    schema_dir: "{schema}"
  environment:
    DEVICE_ID: "{rank}"
    RANK_ID: "{rank}"
    RANK_SIZE: "{ranks}"
    RANK_TABLE_FILE: "{table}"
    MINDSPORE_HCCL_CONFIG_PATH: "{table}"
    DEPLOY_MODE: "0"
    GE_USE_STATIC_MEMORY: "1"

horovod-bert:
  program: run_pretraining_hvd.py
  directory: "{code}"
  options:
    bert_config_file: "{pretrained}/bert_config.json"
    do_eval: "True"
    init_checkpoint: "{pretrained}/bert_model.ckpt"
    input_file: "{shards}"
    learning_rate: "2e-5"
    max_seq_length: "512"
    num_train_steps: "2000000"
    output_dir: "{output}"
    save_checkpoints_steps: "1000"
    train_batch_size: "8"
  environment:
    HOROVOD_HIERARCHICAL_ALLREDUCE: "1"
    MIOPEN_DEBUG_DISABLE_FIND_DB: "1"
    MIOPEN_USER_DB_PATH: /tmp/tensorflow-miopen-{user}-2.8
    LD_LIBRARY_PATH: /opt/rocm/lib
    UCX_TLS: sm,rc,rocm_cpy,rocm_gdr,rocm_ipc
    # mpirun's flags, as they reach a rank.
    OMPI_MCA_pml: ucx
    OMPI_MCA_coll_hcoll_enable: "0"
    OMPI_MCA_hwloc_base_binding_policy: none
    OMPI_COMM_WORLD_RANK: "{rank}"
    OMPI_COMM_WORLD_LOCAL_RANK: "{rank}"
    OMPI_COMM_WORLD_SIZE: "4"
  job: # scontrol show job
    {Partition: normal, NumNodes: "1", NumTasks: "4", CPUs/Task: "8", OverSubscribe: "NO", TresPerNode: "gres:dcu:4"}

oneflow-resnet50:
  program: of_cnn_train_val.py
  directory: /workspace/Classification/cnns
  options:
    batch_size_per_device: "64"
    gpu_num_per_node: "2"
    learning_rate: "0.256"
    loss_print_every_n_iter: "1"
    model: resnet50
    model_save_dir: "{output}"
    model_update: momentum
    node_ips: "{addresses}"
    num_epoch: "1"
    num_nodes: "3"
    train_data_dir: /dataset/train
    train_data_part_num: "6"
    val_batch_size_per_device: "64"
    val_data_dir: /dataset/validation
    val_data_part_num: "6"
  environment: {ENABLE_USER_OP: "True", NCCL_DEBUG: INFO, NODE_NUM: "3", ONEFLOW_DEBUG_MODE: ""}
  amounts: {cpu: "2", memory: 16Gi, nvidia.com/gpu: "2"}

ffdl-tensorflow:
  program: convolutional_network.py
  directory: "{code}"
  options:
    learningRate: "0.001"
    testImagesFile: /data/t10k-images-idx3-ubyte.gz
    testLabelsFile: /data/t10k-labels-idx1-ubyte.gz
    trainImagesFile: /data/train-images-idx3-ubyte.gz
    trainLabelsFile: /data/train-labels-idx1-ubyte.gz
    trainingIters: "2000"
  environment:
    DATA_DIR: /data
    MODEL_DIR: "{code}"
    RESULT_DIR: "{output}"
    TRAINING_ID: "{run}"
    NUM_LEARNERS: "{learners}"
    LEARNER_ID: "{learner}"
    GPU_COUNT: "0"
  amounts: {cpu: 250m, memory: 1Gi}

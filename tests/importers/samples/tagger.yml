name: tagger
description: Tags parts of speech
version: "2"
learners: 2
gpus: 2
cpus: 3
memory: 4Gb
data_stores:
  - id: team-objects
    type: mount_cos
    training_data:
      container: treebank
    training_results:
      container: taggers
    connection:
      auth_url: https://objects.example.com
      user_name: key-of-ada
      password: hunter2-of-ada
framework:
  name: pytorch
  version: "2.1.0"
  command: |
    python3 tag.py --data $DATA_DIR
      --out $RESULT_DIR

name: ranker
num_nodes: 2
workdir: .
resources:
  infra: aws
  accelerators: {A100: 4}
  cpus: 16+
  memory: 64+
  image_id: docker:registry.example.com/ranker:2
  job_recovery: {max_restarts_on_errors: 2, recover_on_exit_codes: [33]}
envs:
  SIZE: small
  SEED:
  WANDB_API_KEY: hunter2
file_mounts:
  /clicks: s3://logs/clicks-$SIZE
  /out: {name: ranker-results, mode: MOUNT}
  ~/.netrc: ~/.netrc
setup: |
  pip install -r requirements.txt
run: |
  python rank.py --clicks /clicks/day-1 --old /clicks2 --save /out --also $PWD/out

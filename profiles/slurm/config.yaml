# snakemake --profile profiles/slurm --configfile FILE
# It needs snakemake-executor-plugin-slurm. Set your account and partitions below.

executor: slurm
jobs: 100
latency-wait: 60
# A training job that was cut off continues from its newest checkpoint.
retries: 2

default-resources:
  slurm_account: my_account
  slurm_partition: cpu

# Only training and prediction ask for a GPU.
set-resources:
  train_run:
    slurm_partition: gpu
    gpu: 1
  predict_dataset:
    slurm_partition: gpu
    gpu: 1

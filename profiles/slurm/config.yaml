# snakemake --profile profiles/slurm --configfile FILE
# It needs snakemake-executor-plugin-slurm. Set your account and partitions below.

executor: slurm
jobs: 100
latency-wait: 60
# A job that failed or was cut off goes on where it was, with twice the memory and time.
retries: 3

default-resources:
  slurm_account: my_account
  slurm_partition: cpu

# Only training and prediction ask for GPUs.
set-resources:
  train_run:
    slurm_partition: gpu
  predict_dataset:
    slurm_partition: gpu

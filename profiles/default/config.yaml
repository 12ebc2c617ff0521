# Snakemake applies this to every call, beneath any --profile and the command line.

# One failed run does not stop the others.
keep-going: true
# After an interruption, the same command carries on.
rerun-incomplete: true
# Snakemake's lock outlives a killed call. voxmill takes one that dies with its holder.
nolock: true
# Keys decide what is stale: not changed code, parameters or environments.
rerun-triggers: [mtime]
scheduler: greedy

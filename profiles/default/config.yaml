# Snakemake applies this to every call. It overrules a --profile, and the command line overrules it.

# Snakemake reads a config before it reads the Snakefile, and answers a malformed one with pages of traceback.
__use_yte__: true
__definitions__:
  - import sys, voxmill.config.reading
  - voxmill.config.reading.check_before_snakemake(sys.argv[1:])

# One failed run does not stop the others.
keep-going: true
# After an interruption, the same command carries on.
rerun-incomplete: true
# Snakemake's lock outlives a killed call. voxmill takes one that dies with its holder.
nolock: true
# Keys decide what is stale: not changed code, parameters or environments.
rerun-triggers: [mtime]
scheduler: greedy

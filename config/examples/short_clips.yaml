# The first of two stages: an encoder that knows ImageNet is trained, with its decoder, on clips of two frames.
#   VOXMILL_DATA=... snakemake --cores 2 --configfile config/examples/tracking.yaml config/examples/short_clips.yaml

name: short_clips

model: {pretrained: timm/resnet18.a1_in1k}

training: {iterations: 600}

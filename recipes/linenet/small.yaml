# A small model for a CPU and a few dozen labelled photographs. It downloads ImageNet weights of 47 MB.
#   accelerate launch scripts/train_linenet.py --config recipes/linenet/small.yaml --train_data my_images
backbone: resnet18
backbone_weights: timm/resnet18.a1_in1k
backbone_stages: 2
fpn_channels: 64
dim_loi: 32
dim_fc: 256
use_slop: 1
image_width: 512
image_height: 384

flips: both
zoom: 0.3
color_jitter: 0.3
global_batch_size: 2
learning_rate: 2e-3
lr_scheduler_type: cosine
warmup_ratio: 0.05
weight_decay: 0.05
num_train_epochs: 80

logging_steps: 50
eval_steps: 500

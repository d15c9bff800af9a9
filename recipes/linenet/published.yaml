# LineNet's ResNet-50 with L-CNN's settings, for Wireframe on one GPU. Add --box_branch true for LineNet's side task.
#   accelerate launch scripts/train_linenet.py --config recipes/linenet/published.yaml --train_data wireframe
backbone: resnet50
backbone_weights: timm/resnet50.a1_in1k
fpn_channels: 256
dim_loi: 128
dim_fc: 1024
image_width: 512
image_height: 512
flips: both

global_batch_size: 6
max_tokens_per_device: auto
optim: adam
amsgrad: true
learning_rate: 4e-4
weight_decay: 1e-4
max_grad_norm: 0
warmup_steps: 0
lr_scheduler_type: step
# L-CNN's 10 and 24, times four: each of its epochs has four flipped copies of every image.
lr_decay_epochs: 40
num_train_epochs: 96

dataloader_num_workers: 4
per_device_eval_batch_size: 2
logging_steps: 100
eval_steps: 4000
save_steps: 4000

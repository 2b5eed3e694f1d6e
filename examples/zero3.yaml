# For `accelerate launch`. `swapstore run --nvme-path FOLDER` moves the offloading to that drive.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 1
mixed_precision: "no"
deepspeed_config:
  zero_stage: 3
  offload_param_device: cpu
  offload_optimizer_device: cpu
  gradient_accumulation_steps: 2

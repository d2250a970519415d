# A shard in each process: accelerate launch --config_file configs/fsdp2.yaml --num_processes 4 -m rlhf grpo ...
# On several machines, add --num_machines, --machine_rank and --main_process_ip. It also runs on CPUs.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
# The trainers shard block by block, and read no other FSDP option.
fsdp_config:
  fsdp_version: 2
num_processes: 2
num_machines: 1
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
# The trainers choose their own precision: half precision wherever it is fast. See --dtype.
mixed_precision: "no"
use_cpu: false

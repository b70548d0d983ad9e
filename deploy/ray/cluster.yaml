# For Ray's cluster launcher, on machines that you reach by SSH. From the top of a checkout:
#   RAY_USAGE_STATS_ENABLED=0 .venv/bin/ray up deploy/ray/cluster.yaml
# Each machine needs rsync, make, a C compiler, and the same Python (3.11 or later) with venv.
cluster_name: treadle
auth_mode: token  # `ray up` copies ~/.ray/auth_token to every node, where the daemon finds it

provider:
  type: local
  head_ip: 10.0.0.1
  worker_ips: [10.0.0.2, 10.0.0.3]

auth:
  ssh_user: treadle
  ssh_private_key: ~/.ssh/treadle  # the head is given a copy, to set up the others: use a key for this alone

file_mounts:
  ~/treadle: .
rsync_exclude: [.git]
rsync_filter: [.gitignore]  # which keeps back .venv, models and deploy/secrets

setup_commands:
  - make -C ~/treadle install
  # The launcher reads .bashrc before each command.
  - grep -qs deploy/ray/environment ~/.bashrc || echo '. ~/treadle/deploy/ray/environment' >>~/.bashrc

# Counting TPUs would ask a cloud's metadata address.
head_start_ray_commands:
  - ray stop
  - treadle cluster certify ~/.ray/tls --token-file ~/.ray/auth_token
  - >-
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --include-dashboard=false
    --disable-usage-stats --resources='{"TPU":0}' --object-store-memory=83886080

worker_start_ray_commands:
  - ray stop
  - treadle cluster certify ~/.ray/tls --token-file ~/.ray/auth_token
  - >-
    ray start --address=$RAY_HEAD_IP:6379
    --disable-usage-stats --resources='{"TPU":0}' --object-store-memory=83886080

# `ray up cluster.yaml`: a CPU head and up to eight four-GPU workers on AWS. See docs/cluster.md.
# Change the region, the bucket, the image and the instance profile before the first start.
cluster_name: hclbr
auth_mode: token
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  # One zone, so that workers exchange rows over short links.
  availability_zone: us-west-2a
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py314-gpu
  container_name: hclbr
  run_options:
    - --ulimit nofile=65536:65536
    # Shared storage. DATASET and RUN go below it, and the demo puts its own there.
    - --env HCLBR_STORAGE=s3://your-bucket/hclbr
    - --env AWS_DEFAULT_REGION=us-west-2

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      # Your region's newest "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 22.04)".
      # Ray's default is from Ubuntu 18.04, and torch needs a current NVIDIA driver.
      ImageId: &image ami-your-image
      IamInstanceProfile: &profile
        # Its role reads and writes the bucket. To start workers, it also needs EC2 and iam:PassRole on itself.
        Name: your-instance-profile
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true}
  gpu_worker:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g5.12xlarge
      ImageId: *image
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk

# Only the project: `ray up` reads and hashes everything below a mount, whatever rsync then leaves out.
file_mounts:
  ~/hclbr-dist/data_prep: data_prep
  ~/hclbr-dist/hclbr_common: hclbr_common
  ~/hclbr-dist/hclbr_dist: hclbr_dist
  ~/hclbr-dist/jobs: jobs
  ~/hclbr-dist/README.md: README.md
  ~/hclbr-dist/constraints.txt: constraints.txt
  ~/hclbr-dist/install.sh: install.sh
  ~/hclbr-dist/pyproject.toml: pyproject.toml
rsync_exclude: ["**/__pycache__", "**/__pycache__/**"]

setup_commands:
  - sh ~/hclbr-dist/install.sh

# The dashboard listens on the head's loopback only. `ray dashboard cluster.yaml` tunnels to it.
head_start_ray_commands:
  - ray stop
  - >-
    cd ~/hclbr-dist && ray start --head --port=6379 --object-manager-port=8076
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076

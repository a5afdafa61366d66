# `kubectl apply -f rayjob.yaml`: one training job on a KubeRay cluster of its own. See docs/cluster.md.
# Change the image, the bucket, the region and the service account first.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: hclbr-train
spec:
  entrypoint: >-
    python /home/ray/hclbr-dist/jobs/train.py s3://your-bucket/hclbr/shop s3://your-bucket/hclbr/run
    workers=8 device=cuda
  shutdownAfterJobFinishes: true
  # A lost head ends the job. The next attempt resumes from RUN.
  backoffLimit: 2
  # Gives up on pods that are never scheduled.
  preRunningDeadlineSeconds: 1800
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          # It needs to read and write the bucket.
          serviceAccountName: &account your-service-account
          containers:
            - name: head
              image: &image your-registry/hclbr-dist
              env: &environment
                - {name: AWS_DEFAULT_REGION, value: us-west-2}
                - name: WANDB_API_KEY
                  valueFrom:
                    secretKeyRef: {name: wandb, key: api-key, optional: true}
              resources:
                requests: &head {cpu: "4", memory: 16Gi}
                limits: *head
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: *account
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                env: *environment
                resources:
                  requests: &worker {cpu: "32", memory: 128Gi, nvidia.com/gpu: "4"}
                  limits: *worker

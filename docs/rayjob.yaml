# NOT RUN: this KubeRay job has not been tried on Kubernetes. The image needs recsys[ray,s3] and ray[default],
# and the service account needs access to both buckets.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: clicks-day-7
spec:
  # With resume, the same job goes on after its driver is lost.
  entrypoint: >-
    recsys-train dataset=custom 'dataset.path="s3://logs/clicks/day=1..7"' dataset.label=clicked
    dataset.cache_dir=s3://team/cache output_dir=s3://team/runs/7 resume=s3://team/runs/7
    cluster=ray cluster.workers=8 cluster.address=auto
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          serviceAccountName: recsys
          containers:
            - name: head
              image: IMAGE
              # The driver leads the ingest.
              resources: {limits: {cpu: 8, memory: 64Gi}}
    workerGroupSpecs:
      - groupName: ranks
        replicas: 8
        minReplicas: 8
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: recsys
            containers:
              - name: worker
                image: IMAGE
                resources: {limits: {cpu: 16, memory: 128Gi, nvidia.com/gpu: 1}}

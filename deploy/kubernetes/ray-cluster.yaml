# For KubeRay 1.6 or later. Replace the image with one built from deploy/docker/Dockerfile, here and in service.yaml.
# For InfiniBand or RoCE, see rdma.patch.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: gpumuster-ray
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: gpumuster}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}  # No ranks go here.
    template:
      metadata:
        labels: {app.kubernetes.io/part-of: gpumuster}
      spec:
        securityContext: {runAsNonRoot: true}
        containers:
          - name: ray-head
            image: registry.example/gpumuster:0.2.0
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpus
      replicas: 2
      minReplicas: 0
      maxReplicas: 64
      rayStartParams: {}
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: gpumuster}
        spec:
          securityContext: {runAsNonRoot: true}
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: ray-worker
              image: registry.example/gpumuster:0.2.0
              resources:
                limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "4"}  # Sharded tensors count against the memory.

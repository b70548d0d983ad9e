# The operator must run with ENABLE_INIT_CONTAINER_INJECTION=false. The container that it would add to each worker's
# pod has no certificate, so it would wait for the head for ever.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: treadle
  annotations:
    # The pods run `treadle cluster` in place of `ray start`, which would ask cloud metadata addresses about the
    # machine, report to Ray's makers, lower the workers' priority and kill one whose model fills its memory.
    ray.io/overwrite-container-cmd: "true"
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    rayStartParams: {}
    template:
      metadata: &metadata
        labels: { app.kubernetes.io/part-of: treadle }
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          fsGroup: 10001
          seccompProfile: { type: RuntimeDefault }
        containers:
          - name: ray
            image: treadle-cpu
            args: [cluster, start, --foreground, --no-workers]
            env: &env
              - { name: RAY_AUTH_MODE, value: token }
              - { name: RAY_AUTH_TOKEN_PATH, value: /run/ray/token }
            ports: [{ name: gcs-server, containerPort: 6379 }]
            # KubeRay's own probes ask Ray's dashboard, which is not installed.
            readinessProbe: { tcpSocket: { port: 6379 }, periodSeconds: 5 }
            livenessProbe: { tcpSocket: { port: 6379 }, periodSeconds: 10, failureThreshold: 18 }
            resources:
              requests: { cpu: 500m, memory: 2Gi }
              limits: { memory: 2Gi }
            securityContext: &confined
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: { drop: [ALL] }
            volumeMounts: &mounts
              - { name: token, mountPath: /run/ray, readOnly: true }
              - { name: tmp, mountPath: /tmp }
              - { name: cache, mountPath: /cache }
        volumes: &volumes
          - { name: token, secret: { secretName: treadle-ray-token } }
          - { name: tmp, emptyDir: {} }
          - { name: cache, emptyDir: {} }  # for the copy of the model that the daemon sends

  workerGroupSpecs:
    - groupName: cpu
      replicas: 2
      minReplicas: 0
      maxReplicas: 256
      rayStartParams: {}
      template:
        metadata: *metadata
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: *user
          containers:
            - name: ray
              image: treadle-cpu
              args: &join [cluster, join, "treadle-head-svc:6379", --foreground]
              env: *env
              # The node's port, which does not wait for a model to load.
              readinessProbe: &ready { tcpSocket: { port: 6380 }, periodSeconds: 5 }
              livenessProbe: &live { tcpSocket: { port: 6380 }, periodSeconds: 10, failureThreshold: 18 }
              # The worker takes its threads and the size of its KV pool from the limits.
              resources:
                limits: { cpu: "4", memory: 16Gi }
              securityContext: *confined
              volumeMounts: *mounts
          volumes: *volumes

    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 256
      rayStartParams: {}
      template:
        metadata: *metadata
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: *user
          tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
          containers:
            - name: ray
              image: treadle-cuda
              args: *join
              env: *env
              readinessProbe: *ready
              livenessProbe: *live
              resources:
                limits: { cpu: "4", memory: 16Gi, nvidia.com/gpu: "1" }
              securityContext: *confined
              volumeMounts: *mounts
          volumes: *volumes

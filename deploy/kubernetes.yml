# A training job with the service as a sidecar (Kubernetes 1.29 or later), on a node's own NVMe drive.
# Set the node, the drive's path, the sizes and the images.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: { name: local-nvme }
provisioner: kubernetes.io/no-provisioner
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: v1
kind: PersistentVolume
metadata: { name: gpu-node-1-nvme }
spec:
  storageClassName: local-nvme
  capacity: { storage: 3Ti }
  accessModes: [ReadWriteOnce]
  local: { path: /mnt/nvme }
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions:
            - { key: kubernetes.io/hostname, operator: In, values: [gpu-node-1] }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: swap }
spec:
  storageClassName: local-nvme
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 3Ti }
---
apiVersion: batch/v1
kind: Job
metadata: { name: fine-tune }
spec:
  template:
    metadata:
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9410" }
    spec:
      restartPolicy: Never
      # The service takes clients of its own user only.
      securityContext: { runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, runAsNonRoot: true }
      volumes:
        - name: swap
          persistentVolumeClaim: { claimName: swap }
        - name: socket
          emptyDir: {}
      initContainers:
        - name: swapstore
          image: swapstore
          restartPolicy: Always
          args:
            - serve
            - --nvme-path=/nvme
            - --host-memory=64GiB
            - --socket=/run/swapstore/socket
            - --metrics-port=9410
            - --metrics-addr=0.0.0.0
          ports:
            - { name: metrics, containerPort: 9410 }
          startupProbe:
            httpGet: { path: /metrics, port: metrics }
          resources:
            requests: { cpu: "8", memory: 66Gi }
            limits: { memory: 66Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: swap, mountPath: /nvme }
            - { name: socket, mountPath: /run/swapstore }
      containers:
        # Its config has "swapstore": {"server": "/run/swapstore/socket"}.
        - name: train
          image: your-training-image
          command: [torchrun, --standalone, --nproc-per-node=8, train.py]
          resources:
            limits: { nvidia.com/gpu: 8 }
          volumeMounts:
            - { name: socket, mountPath: /run/swapstore }

# A training job with the service as a sidecar (Kubernetes 1.29 or later), on a node's own NVMe drive.
# Set the node, the folder, the sizes, the images and the checkpoints' storage class.
# The folder and the checkpoints' volume must be writable by user 1000. On the node:
#   install --directory --owner 1000 --group 1000 /mnt/nvme/swapstore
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
  local: { path: /mnt/nvme/swapstore }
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
# On storage that outlives the node. A save needs room for two checkpoints.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: checkpoints }
spec:
  storageClassName: your-shared-storage
  accessModes: [ReadWriteMany]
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
      # Time for a step and a save. The sidecar is stopped only after the training has ended.
      terminationGracePeriodSeconds: 330
      # The service takes clients of its own user only. There is no fsGroup, which would change the
      # group and the mode of every file on the volumes.
      securityContext: { runAsUser: 1000, runAsGroup: 1000, runAsNonRoot: true }
      volumes:
        - name: swap
          persistentVolumeClaim: { claimName: swap }
        - name: socket
          emptyDir: {}
        - name: checkpoints
          persistentVolumeClaim: { claimName: checkpoints }
        # NCCL and data loaders need more than the default 64 MiB. It counts as the job's memory.
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 16Gi }
        - name: home
          emptyDir: {}
      initContainers:
        - name: swapstore
          image: your-swapstore-image # from deploy/Dockerfile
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
            periodSeconds: 2
            failureThreshold: 60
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
          # torch 2.11 has no --shutdown-timeout, and kills the ranks 30 s after the signal.
          command: [torchrun, --standalone, --nproc-per-node=8, --shutdown-timeout=300, train.py]
          # torch and transformers keep caches under these, and the image may not know the user.
          env:
            - { name: HOME, value: /home/trainer }
            - { name: USER, value: trainer }
          # `swapstore plan --ranks 8 --gpu-memory ...`'s RAM in all, less its pools, plus /dev/shm.
          # This is enough for a 13B model.
          resources:
            requests: { cpu: "16", memory: 96Gi }
            limits: { memory: 96Gi, nvidia.com/gpu: 8 }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: checkpoints, mountPath: /checkpoints }
            - { name: shm, mountPath: /dev/shm }
            - { name: home, mountPath: /home/trainer }
            - { name: socket, mountPath: /run/swapstore }

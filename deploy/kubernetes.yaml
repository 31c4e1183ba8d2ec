apiVersion: v1
kind: ConfigMap
metadata:
  name: chairlift
data:
  config.yaml: |
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    served-model-name: smol
    max-model-len: 8k
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chairlift
spec:
  replicas: 1
  selector:
    matchLabels:
      app: chairlift
  template:
    metadata:
      labels:
        app: chairlift
    spec:
      terminationGracePeriodSeconds: 45  # The pause before SIGTERM, --drain-seconds, and some to spare.
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
      containers:
        - name: chairlift
          image: chairlift:0.1.0  # Put your registry's name for it here.
          args: [--config, /etc/chairlift/config.yaml]
          env:
            - name: CHAIRLIFT_API_KEY
              valueFrom:
                secretKeyRef:
                  name: chairlift
                  key: api-key
          ports:
            - name: http
              containerPort: 8000
          resources:
            limits:  # The threads and the KV cache are sized from these. For a GPU, add nvidia.com/gpu: 1.
              cpu: 4
              memory: 8Gi
          livenessProbe:
            httpGet:
              path: /live
              port: http
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:  # The Service goes on sending requests for a moment, and after SIGTERM they would be refused.
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - name: config
              mountPath: /etc/chairlift
            - name: data
              mountPath: /data
      volumes:
        - name: config
          configMap:
            name: chairlift
        - name: data  # A persistent volume here saves each new pod the download and the compiling, and keeps its prefixes.
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: chairlift
spec:
  selector:
    app: chairlift
  ports:
    - name: http
      port: 8000
      targetPort: http

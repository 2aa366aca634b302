apiVersion: apps/v1
kind: Deployment
metadata:
  name: seedspec-gateway
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: seedspec
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: seedspec
        app.kubernetes.io/component: gateway
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # their variables would start with SEEDSPEC_, as flags' do
      terminationGracePeriodSeconds: 45 # longer than --drain-seconds
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      volumes:
        - { name: models, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
      containers:
        - name: gateway
          envFrom:
            - configMapRef: { name: seedspec }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: tmp, mountPath: /tmp }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: seedspec, key: hf-token, optional: true }
            - name: SEEDSPEC_API_KEY
              valueFrom:
                secretKeyRef: { name: seedspec, key: api-key }
          image: seedspec-gateway
          args: [gateway, "--verifier=seedspec-verifier:50053", "--drafter=seedspec-draft:50052"]
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 50051 }
          resources:
            requests: { cpu: "1", memory: 2Gi }
          lifecycle:
            preStop: # until no proxy sends it new requests, which it would refuse
              sleep: { seconds: 5 }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            grpc: { port: 50051 }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe: # not gRPC's, which fails while there is no verifier
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
---
apiVersion: v1
kind: Service
metadata:
  name: seedspec
spec:
  selector:
    app.kubernetes.io/name: seedspec
    app.kubernetes.io/component: gateway
  ports:
    - { name: http, port: 8000 }
    - { name: grpc, port: 50051, appProtocol: kubernetes.io/h2c }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: seedspec-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: seedspec
      app.kubernetes.io/component: gateway

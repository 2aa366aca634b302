# Workers check no API key, so only gateways may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: seedspec-workers
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: seedspec
    matchExpressions:
      - { key: app.kubernetes.io/component, operator: In, values: [verifier, draft] }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: seedspec
              app.kubernetes.io/component: gateway

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - gateway.yaml
  - verifier.yaml
  - draft.yaml
  - network-policy.yaml

# An overlay points these at the registry that the images were pushed to.
images:
  - name: seedspec-gateway
    newTag: 0.1.0
  - name: seedspec-worker-gpu
    newTag: 0.1.0

configMapGenerator:
  - name: seedspec
    literals:
      - SEEDSPEC_MODEL=meta-llama/Llama-3.1-8B-Instruct
      - SEEDSPEC_DRAFT=ibm-fms/llama3-8b-accelerator
      # Set these to commits. Otherwise a verifier that starts after `main` has moved is refused.
      - SEEDSPEC_REVISION=
      - SEEDSPEC_DRAFT_REVISION=
      - SEEDSPEC_NUM_DRAFT_TOKENS=4
      - SEEDSPEC_MAX_MODEL_LEN=32768 # so that replicas agree, whatever their free memory
      - SEEDSPEC_DEVICE=cuda:0
      - SEEDSPEC_HOST=0.0.0.0
      - SEEDSPEC_LOG_FORMAT=json

# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
#
# Both workers share GPU 0, unless VERIFIER_GPU and DRAFT_GPU say otherwise.
services:
  draft:
    build: { target: worker-gpu }
    environment:
      SEEDSPEC_DEVICE: cuda:0 # the container's only one; `auto` would settle for the CPU
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["${DRAFT_GPU:-0}"], capabilities: [gpu] }]

  verifier:
    build: { target: worker-gpu }
    environment:
      SEEDSPEC_DEVICE: cuda:0
    depends_on:
      draft: { condition: service_healthy } # it sizes its pool from what the drafter leaves
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["${VERIFIER_GPU:-0}"], capabilities: [gpu] }]

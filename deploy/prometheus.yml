global:
  scrape_interval: 5s

scrape_configs:
  - job_name: seedspec
    static_configs:
      - targets: ["gateway:8000"]

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: aenv
    authorization:
      credentials_file: api-key  # Beside this file, with the key that `aenv env` prints.
    static_configs:
      - targets: ["127.0.0.1:8000"]  # Every node, not a load balancer.

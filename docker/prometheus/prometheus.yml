global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: demur
    # In a container, start.sh puts one of the service's keys in place of this file.
    authorization: {credentials_file: api-key}
    static_configs:
      - targets: ["demur:8000"]

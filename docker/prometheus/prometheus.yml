global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: demur
    static_configs:
      - targets: ["demur:8000"]

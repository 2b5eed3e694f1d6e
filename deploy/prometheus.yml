global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: swapstore
    static_configs:
      # The service's --metrics-port. With embedded stores, list metrics_port + each local rank.
      - targets: ["127.0.0.1:9410"]

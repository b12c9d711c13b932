# A router's page covers the cluster, so the routers are all there is to scrape. The alerts and
# the dashboard take one job and namespace for one cluster, and jobs whose names begin with tessera.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: tessera
    static_configs:
      - targets: ["127.0.0.1:8000"]

# The job of prometheus.yml, for Kubernetes.
scrape_configs:
  # Pods and not the Service, which drops the routers just when a pool is empty.
  - job_name: tessera
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: app.kubernetes.io/name=tessera,app.kubernetes.io/component=router
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: http, action: keep}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}

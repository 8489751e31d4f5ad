apiVersion: 1
providers:
  - name: demur
    type: file
    options: {path: /etc/grafana/provisioning/dashboards}

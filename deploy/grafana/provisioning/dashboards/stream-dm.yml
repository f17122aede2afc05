apiVersion: 1
providers:
  - name: stream-dm
    type: file
    options:
      path: /etc/grafana/dashboards

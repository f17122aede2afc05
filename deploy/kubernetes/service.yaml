apiVersion: v1
kind: Service
metadata:
  name: stream-dm
  labels:
    app.kubernetes.io/name: stream-dm
spec:
  clusterIP: None
  # The console and the metrics are needed most while the engine is not ready.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: stream-dm
  ports:
    - name: http
      port: 9464
      targetPort: http

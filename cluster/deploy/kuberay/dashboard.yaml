# `fleettune serve`: the dashboard, and /metrics for Prometheus, which sends api-token as its bearer token.
apiVersion: v1
kind: Service
metadata:
  name: fleettune-dashboard
  labels: {app: fleettune-dashboard}
spec:
  selector: {app: fleettune-dashboard}
  ports:
    - {name: http, port: 8642}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fleettune-dashboard
spec:
  replicas: 1
  selector:
    matchLabels: {app: fleettune-dashboard}
  template:
    metadata:
      labels: {app: fleettune-dashboard}
    spec:
      containers:
        - name: serve
          image: fleettune:0.1.0
          command: [fleettune, serve, --host, 0.0.0.0]
          env:
            - {name: FLEETTUNE_LEDGER, value: "redis://fleettune-redis:6379/0"}
            - name: FLEETTUNE_LEDGER_PASSWORD
              valueFrom:
                secretKeyRef: {name: fleettune, key: ledger-password}
            - name: FLEETTUNE_API_TOKEN
              valueFrom:
                secretKeyRef: {name: fleettune, key: api-token}
          ports:
            - {name: http, containerPort: 8642}
          readinessProbe:
            tcpSocket: {port: http}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
